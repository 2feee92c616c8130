import os
import time

import pytest

from kinetrope.bench.isolation import JobLost, Worker


@pytest.mark.slow
def test_a_crash_costs_one_job_and_a_hang_is_ended():
    worker = Worker()
    try:
        first = worker.run(os.getpid, seconds=120)
        assert worker.run(os.getpid, seconds=120) == first != os.getpid()
        with pytest.raises(JobLost, match="died with status 7"):
            worker.run(os._exit, 7, seconds=120)
        with pytest.raises(JobLost, match="ZeroDivisionError"):
            worker.run(divmod, 1, 0, seconds=120)
        with pytest.raises(JobLost, match="no answer"):
            worker.run(time.sleep, 1000, seconds=0.1)
    finally:
        worker.stop()
