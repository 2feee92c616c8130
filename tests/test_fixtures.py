import subprocess
import sys
from pathlib import Path


def test_launches_fails_a_test_that_ran_no_kernel_but_not_one_that_skipped(tmp_path):
    (tmp_path / "test_two.py").write_text(
        "import pytest\ndef test_idle(launches): pass\ndef test_skipping(launches): pytest.skip()\n"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-q", "--rootdir", tmp_path, tmp_path]
    ran = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert "no kernel ran" in ran.stdout and "1 failed, 1 skipped in" in ran.stdout
