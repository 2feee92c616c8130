import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import kinetrope
from kinetrope.kernels.watch import poisoning, recording

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches():
    """Runs the test on the kernels, with NaN in their outputs first, and fails it if none was launched."""
    with kinetrope.backend("triton"), poisoning(), recording() as launched:
        yield launched
    assert launched, "no kernel ran"


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    """Runs the test on each backend."""
    if request.param == "triton":
        request.getfixturevalue("launches")
    with kinetrope.backend(request.param):
        yield request.param
