"""Choosing a backend: by block, by thread, by environment, and where Triton is absent."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.runtime.launch import recording
from tests.ops.calls import build
from tests.ops.support import assert_same


def runs_a_kernel():
    with recording() as launched:
        ops.adaln(torch.ones(1, 8))
    return any(launch.is_triton for launch in launched)


def python(code, **environment):
    inherited = {
        key: value for key, value in os.environ.items() if key not in ("KINETROPE_BACKEND", "TRITON_INTERPRET")
    }
    root = Path(kinetrope.__file__).parent.parent
    return subprocess.run(
        [sys.executable, "-c", code], env=inherited | environment, cwd=root, capture_output=True, text=True
    )


def test_blocks_nest_and_end_even_on_an_error():
    with kinetrope.backend("triton"):
        with pytest.raises(KeyError), kinetrope.backend("torch"):
            assert not runs_a_kernel()
            raise KeyError
        assert runs_a_kernel()


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match=r"backend.*'torch', .* got 'cuda'"), kinetrope.backend("cuda"):
        pass


def test_each_thread_has_its_own_backend():
    names, all_inside = ["triton", "torch", "triton", "auto"], Barrier(4, timeout=60)

    def work(name):
        with kinetrope.backend(name):
            all_inside.wait()
            ran = runs_a_kernel()
            all_inside.wait()
        return ran

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, names)) == [True, False, True, False]


def test_threads_may_run_ops_at_the_same_time(backend):
    def work(name):
        with kinetrope.backend(backend):
            call = build(name, n=1)
            leaves = call.leaves()
            outputs = call.op(*leaves)
            return [*outputs, *torch.autograd.grad(outputs, leaves, outputs)]

    names = ["rope-head_norm", "residual_adaln", "ring_attention", "downsample"]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, names * 2))
    for results, expected in zip(found, [work(name) for name in names] * 2, strict=True):
        assert_same(results, expected)


def test_the_environment_sets_the_default_of_every_thread():
    """The process is also fresh, so its first append is the one that any tuning would repeat."""
    done = python(
        """
import threading, torch, kinetrope
from kinetrope.runtime.launch import recording

def append():
    with recording() as launched:
        ring.append(x, x)
    print(bool(launched), ring.clock.item())

ring, x = kinetrope.ops.RingKV(4, 1, 1, 8), torch.ones(1, 1, 1, 8)
append()
with kinetrope.backend("torch"):
    append()
    thread = threading.Thread(target=append)
    thread.start()
    thread.join()
""",
        KINETROPE_BACKEND="triton",
    )
    assert done.stdout.splitlines() == ["True 1", "False 2", "True 3"], done.stderr


def test_an_unknown_default_is_named():
    done = python("import kinetrope.ops", KINETROPE_BACKEND="cuda")
    assert "KINETROPE_BACKEND must be one of 'auto', 'triton', 'hopper', 'cpu', 'torch', " in done.stderr
    assert "got 'cuda'" in done.stderr


def test_the_ops_need_nothing_but_torch():
    done = python(
        """
import sys
sys.modules.update(dict.fromkeys(["triton", "numba", "numpy", "typer", "rich", "transformers"]))
import torch, kinetrope
from kinetrope import ops

x = torch.ones(1, 4, 4, 8, requires_grad=True)
ring = ops.RingKV(3, 4, 4, 8)
ring.append(x, x)
outputs = [
    *ops.rope(x, x, *ops.rope_table_2d([(2, 2)], 8)),
    *ops.residual_adaln(x[0], x[0]),
    ops.attention(x, x, x, causal_block=2),
    ops.varlen_attention(x[0], x[0], x[0], torch.tensor([0, 4]), 4),
    ops.ring_attention(x, x, x, ring),
    ops.pixel_shuffle_downsample(x[0, 0], [(2, 2)]),
    ops.pixel_shuffle(x, 2),
]
sum(y.sum() for y in outputs).backward()
print([name for name in sys.modules if name.startswith(("kinetrope.bench", "kinetrope.models", "kinetrope.cli"))])
with kinetrope.backend("triton"):
    ops.adaln(x[0])
"""
    )
    assert done.stdout == "[]\n", done.stderr
    assert "ImportError: the triton backend cannot run this call: it needs Triton" in done.stderr
