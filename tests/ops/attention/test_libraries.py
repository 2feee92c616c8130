"""Other libraries' attention, which runs only on a GPU.

Without one, torch's own `varlen_attn` runs down to its CUDA kernel, and the formula takes that kernel's place. That
checks our runs of keys, their merge and the arguments. flash-attn's place is taken by `ops.compat`, whose signatures
`compat/test_upstream.py` holds to the real ones.
"""

import sys
from functools import partial
from types import ModuleType
from unittest.mock import Mock

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.ops import compat
from kinetrope.ops.attention import shared
from kinetrope.runtime.context import replanning
from kinetrope.verify.accuracy import compare
from kinetrope.verify.cases.attention import Dense, Varlen
from kinetrope.verify.cases.ring import MovedSinks, RingAttention
from kinetrope.verify.check import check
from kinetrope.verify.problem import Filler
from kinetrope.verify.survey import serves
from tests import formulas
from tests.ops.oracles import finite, over_spans
from tests.ops.support import Maker

RINGS = [
    *(RingAttention(5, 3, 2, 16, clock, streams=2, sink=1, group=2, extra=1) for clock in (0, 1, 3, 6, 7)),
    RingAttention(8, 3, 1, 16, 13, dilation=2),
    MovedSinks(6, 3, 2, 16, 9, frames=2, sink=2),
]


class VarlenWithLse(Varlen):
    def call(self, new):
        return super().call(new) | {"return_lse": True}


@pytest.fixture
def without_a_gpu(monkeypatch):
    """Yields the storage of each k that reached the kernel."""
    storages = []

    def kernel(q, k, v, starts, k_starts, *_, scale=None, seqused_k=None, **unused):
        assert starts.dtype == k_starts.dtype == torch.int32
        storages.append(k.untyped_storage().data_ptr())
        out, lse = torch.full_like(q, torch.nan), torch.full(q.shape[:2], torch.inf)  # what no keys may leave
        for i, count in enumerate(k_starts.diff() if seqused_k is None else seqused_k):
            rows, keys = slice(starts[i], starts[i + 1]), slice(k_starts[i], k_starts[i] + count)
            if count:
                wide = (x.double() for x in (q[rows], k[keys], v[keys]))
                out[rows], lse[rows] = formulas.attention(*wide, scale=scale, return_lse=True)
        return out, lse.T.contiguous(), *(q.new_empty(0) for _ in range(3))

    monkeypatch.setattr(shared, "_is_on_a_gpu", lambda x: True)
    with torch.library._scoped_library("aten", "IMPL") as aten, replanning(backend="varlen"):
        aten.impl("_flash_attention_forward", kernel, "CPU")
        yield storages


reads_rings = pytest.mark.skipif(not shared._varlen_takes("seqused_k"), reason="this torch's varlen_attn cannot")


@reads_rings
@pytest.mark.parametrize("workload", RINGS, ids=str)
def test_a_ring_is_read_in_runs(without_a_gpu, workload):
    assert check(workload.build(Filler(torch.device("cpu"), torch.float16))).accuracy.passed
    assert len(without_a_gpu) >= 3


@reads_rings
def test_the_library_is_given_the_rings_own_memory(without_a_gpu):
    ring, x = ops.RingKV(4, 2, 2, 16, dtype=torch.float16), Maker(torch.float16)(1, 2, 2, 16)
    ops.ring_attention(x, x, x, ring)
    assert without_a_gpu[1:] == [ring._keys.untyped_storage().data_ptr()] * 2


@pytest.mark.parametrize("backward", [False, True])
def test_spans_with_no_keys_and_tokens_in_no_span_give_zeros(without_a_gpu, backward):
    make, bounds, k_bounds = Maker(torch.float16), [0, 3, 5, 9], [0, 4, 4, 11]
    spans = {"cu_seqlens": torch.tensor(bounds), "cu_seqlens_k": torch.tensor(k_bounds)}
    op = partial(ops.varlen_attention, **spans, max_seqlen=4, max_seqlen_k=7, return_lse=True)
    plain = partial(over_spans, bounds=bounds, k_bounds=k_bounds, return_lse=True)
    inputs = [make(10, 2, 16), make(11, 2, 16), make(11, 2, 16)]
    assert all(each.passed for each in compare(finite(op), finite(plain), inputs, backward=backward))
    assert len(without_a_gpu) == 1


@reads_rings
def test_a_library_serves_a_compiled_call_with_gradients(without_a_gpu):
    torch.compiler.reset()
    problem = RINGS[3].build(Filler(torch.device("cpu"), torch.float16))
    compiled = torch.compile(problem.op, fullgraph=True, backend="aot_eager")
    assert all(each.passed for each in compare(compiled, problem.formula, problem.inputs, backward=True))
    assert len(without_a_gpu) == 3


@pytest.mark.parametrize("workload", [RINGS[0], *RINGS[4:], VarlenWithLse((3, 0, 9), 2, 16)], ids=str)
def test_flash_attn_is_given_arguments_that_it_takes(without_a_gpu, monkeypatch, workload):
    flash_attn = ModuleType("flash_attn")
    for name in ("flash_attn_with_kvcache", "flash_attn_varlen_func"):
        setattr(flash_attn, name, Mock(wraps=kinetrope.backend("torch")(getattr(compat, name))))
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    with kinetrope.backend("flash-attn"):
        assert check(workload.build(Filler(torch.device("cpu"), torch.float16))).accuracy.passed
    assert flash_attn.flash_attn_with_kvcache.called or flash_attn.flash_attn_varlen_func.called


def test_a_flash_attn_without_our_functions_is_absent(without_a_gpu, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", ModuleType("flash_attn"))  # as flash-attn-4 leaves it
    with kinetrope.backend("flash-attn"), pytest.raises(ValueError, match="lacks the functions of flash-attn 2"):
        check(RINGS[0].build(Filler(torch.device("cpu"), torch.float16)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["varlen", "flash-attn"])
@pytest.mark.parametrize("workload", [*RINGS, VarlenWithLse((3, 0, 140), 2, 64)], ids=str)
def test_the_real_kernel(workload, name):
    problem = workload.build(Filler(torch.device("cuda"), torch.bfloat16))
    if not serves(name, problem):
        pytest.skip(f"{name} does not serve it here")
    with kinetrope.backend(name):
        assert check(problem).accuracy.passed


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_cudnns_real_kernel(backward):
    problem = Dense(131, 259, 4, 2, 64, batch=2).build(Filler(torch.device("cuda"), torch.bfloat16))
    if not serves("cudnn", problem):
        pytest.skip("torch does not allow cuDNN here")
    with kinetrope.backend("cudnn"):
        assert check(problem, backward).accuracy.passed
