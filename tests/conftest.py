import gc
import os
import sys
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from packaging.version import Version

import kinetrope
from kinetrope.runtime.launch import poisoning, recording
from tests.in_turn import mark_thorough

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=30)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# What a GPU machine may lack, or have in too old a version.
EXTRAS = {
    "av": "15",
    "diffusers": "0.43",
    "ftfy": "0",
    "huggingface_hub": "0",
    "msgspec": "0.19",
    "playwright": "0",
    "skimage": "0",
    "starlette": "1",
    "transformers": "5.27",
    "uvicorn": "0.58",
    "websockets": "15",
}
for name, oldest in EXTRAS.items():
    if any(Version(found.version) < Version(oldest) for found in metadata.distributions(name=name)):
        sys.modules[name] = None

LAUNCHED = pytest.StashKey()


class ModuleWithExtras(pytest.Module):
    """Skips where an extra that it imports is missing, except in CI, which installs them all."""

    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            missing = (getattr(error.__cause__, "name", None) or "").partition(".")[0]
            if missing in EXTRAS and not os.environ.get("CI"):
                pytest.skip(f"needs {missing}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return ModuleWithExtras.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    def forces_cpu_kernels(item):
        return hasattr(item, "callspec") and item.callspec.params.get("backend") == "cpu"

    items[:] = [item for item in items if not (item.get_closest_marker("gpu") and forces_cpu_kernels(item))]
    mark_thorough(items)


def pytest_collection_finish():
    """The imported libraries are a million objects, which the collector would otherwise walk again and again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_teardown(item):
    if item.get_closest_marker("gpu"):
        torch.cuda.empty_cache()  # other processes share the card


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Here and not in the fixture, whose end a test that has skipped or failed reaches too."""
    result = yield
    assert item.stash.get(LAUNCHED, True), "no kernel ran"
    return result


@pytest.fixture(autouse=True, scope="session")
def untuned(tmp_path_factory):
    """What `tune` has saved for this machine's card would change the routes and tiles that tests expect."""
    os.environ["KINETROPE_TUNING"] = str(tmp_path_factory.mktemp("tuning"))


@pytest.fixture(autouse=True)
def brief_races(monkeypatch):
    """No test looks at a time."""
    if timing := sys.modules.get("kinetrope.bench.timing"):
        monkeypatch.setattr(timing, "_SECONDS_EACH", 0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def launches(request):
    """Runs the test on the kernels, with NaN in their outputs first, and fails it if none was launched."""
    with kinetrope.backend("triton"), poisoning(), recording() as launched:
        request.node.stash[LAUNCHED] = launched
        yield launched


@pytest.fixture
def hub(monkeypatch):
    """`hub(folder)` serves it under any hub name, and returns the names and revisions that get asked for."""

    def serve(folder):
        asked = set()

        def download(name, filename, revision):
            asked.add((name, revision))
            if not (folder / filename).exists():
                raise FileNotFoundError(filename)
            return folder / filename

        monkeypatch.setattr("kinetrope.models.checkpoint._download", download)
        return asked

    return serve


@pytest.fixture(params=["torch", "triton", "cpu"])
def backend(request):
    """Runs the test on each backend."""
    if request.param == "triton":
        request.getfixturevalue("launches")
    elif request.param == "cpu":
        pytest.importorskip("numba")
    with kinetrope.backend(request.param), poisoning() if request.param == "cpu" else nullcontext():
        yield request.param


@pytest.fixture(scope="session")
def golden_root():
    """The folder that holds one folder of upstream outputs for each model. `KINETROPE_GOLDEN` names another."""
    return Path(os.environ.get("KINETROPE_GOLDEN") or Path(__file__).parent / "golden")
