"""The CPU kernels' compiling, caching, threads and rounding. `tests/ops` checks their results."""

import multiprocessing
import os

import pytest
import torch

import kinetrope
from kinetrope import ops
from tests.ops.calls import NAMES, build
from tests.ops.support import assert_same
from tests.runtime.test_backend import python

launch = pytest.importorskip("kinetrope.runtime.cpu.launch")

COUNT_COMPILES = """
import torch, kinetrope
from numba.core.event import install_recorder
with install_recorder("numba:run_pass") as passes, kinetrope.backend("cpu"):
    y = kinetrope.ops.activation(torch.zeros(1, 8), "silu")
print(y.sum().item(), bool(passes.buffer))
"""


@pytest.fixture(autouse=True)
def cpu_kernels():
    with kinetrope.backend("cpu"):
        yield


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_no_size_compiles_a_kernel_again():
    def sweep(sizes):
        for n in sizes:
            ops.adaln(torch.ones(n, 3 * n), torch.ones(3 * n))
            ops.rope(torch.ones(n, n, 2 * n), None, torch.ones(n, n), torch.ones(n, n))
            ops.pixel_shuffle(torch.ones(1, 4 * n, n, 2 * n), 2)
            ops.token_confidence(torch.ones(n, 5 * n))
        return launch._compile.cache_info().currsize

    assert sweep([2]) == sweep([1, 3, 16, 17, 40])


@pytest.mark.slow
def test_a_second_process_compiles_nothing_unless_the_cache_is_damaged(tmp_path):
    def run():
        return python(COUNT_COMPILES, NUMBA_CACHE_DIR=str(tmp_path)).stdout

    assert [run(), run()] == ["0.0 True\n", "0.0 False\n"]
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert run() == "0.0 True\n"


def test_an_unwritable_cache_is_no_error(monkeypatch):
    def refuse(locator):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    monkeypatch.setattr(launch, "_compile", launch._compile.__wrapped__)
    build("activation").check()


def test_importing_the_ops_imports_no_numba_and_without_it_the_twins_run():
    done = python(
        """
import sys, torch, kinetrope.ops
print("numba" in sys.modules)
sys.modules["numba"] = None
print(kinetrope.ops.adaln(torch.ones(1, 8)).sum().item())
with kinetrope.backend("cpu"):
    kinetrope.ops.adaln(torch.ones(1, 8))
"""
    )
    assert done.stdout == "False\n0.0\n"
    assert (
        'ImportError: the cpu backend cannot run this call: Numba is not installed: pip install ".[cpu]"' in done.stderr
    )


@pytest.mark.parametrize("name", [name for name in NAMES if "attention" not in name and "grouped" not in name])
def test_threads_change_no_bit(name, two_threads, monkeypatch):
    monkeypatch.setattr(launch, "_LEAST_ELEMENTS_PER_THREAD", 1)
    call = build(name, n=9)
    shared = call.op()
    torch.set_num_threads(1)
    assert_same(shared, call.op())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_kernels_after_the_parent_has_used_its_threads(two_threads):
    x = torch.randn(512, 512)
    expected = ops.adaln(x).numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(0 if (ops.adaln(x).numpy() == expected).all() else 1)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_value_and_midpoint_rounds_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).float()
    midpoints = values[:-1] / 2 + values[1:] / 2
    wide = torch.cat([values, midpoints, midpoints.nextafter(values[1:]), torch.tensor([-1]).int().view(torch.float32)])
    for part in wide.split(2**16 - 3):
        x = torch.zeros(1, len(part), dtype=dtype)
        torch.testing.assert_close(
            ops.gated_residual(x, x + 1, part)[0], part.to(dtype), rtol=0, atol=0, equal_nan=True
        )


def test_a_tensor_whose_storage_was_freed_is_named():
    weight = torch.ones(8)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight has no memory"):
        ops.adaln(torch.ones(1, 8), weight=weight)
