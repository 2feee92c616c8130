"""Other libraries' attention, on stand-ins that keep their documented contracts, and on a GPU the real ones."""

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.bench.accuracy import compare
from kinetrope.bench.routes import serves
from kinetrope.bench.verify import check
from kinetrope.bench.workloads.attention import Dense
from kinetrope.bench.workloads.problem import Filler
from kinetrope.bench.workloads.ring import MovedSinks, RingAttention
from kinetrope.kernels.runtime.launch import launching
from kinetrope.ops import _attention_libraries
from tests import formulas
from tests.ops.oracles import finite
from tests.ops.support import Maker

RINGS = [
    *(RingAttention(5, 3, 2, 16, clock, streams=2, sink=1, group=2, extra=1) for clock in (0, 1, 3, 6, 7)),
    RingAttention(8, 3, 1, 16, 13, dilation=2),
    MovedSinks(6, 3, 2, 16, 9, frames=2, sink=2),
]


def attend(q, k, v, scale):
    """With no keys the libraries leave junk."""
    if not len(k):
        return torch.full_like(q, torch.nan), q.new_full(q.shape[:2], torch.inf, dtype=torch.float32).T
    out, lse = formulas.attention(q.double(), k.double(), v.double(), scale=scale, return_lse=True)
    return out.to(q.dtype), lse.float().T


@pytest.fixture
def stand_ins(monkeypatch):
    """Returns the storage of each k that they were given."""
    storages = []

    def varlen_attn(q, k, v, starts, k_starts, *_, scale, return_aux=None, enable_gqa=False, seqused_k=None):
        assert starts.dtype == k_starts.dtype == torch.int32
        assert enable_gqa or q.shape[1] == k.shape[1]
        storages.append(k.untyped_storage().data_ptr())
        out, lse = torch.full_like(q, torch.nan), torch.empty(q.shape[1], len(q))
        for i, count in enumerate(k_starts.diff() if seqused_k is None else seqused_k):
            rows, keys = slice(starts[i], starts[i + 1]), slice(k_starts[i], k_starts[i] + count)
            out[rows], lse[:, rows] = attend(q[rows], k[keys], v[keys], scale)
        return out if return_aux is None else (out, lse)

    def with_kvcache(q, k, v, softmax_scale, return_softmax_lse, **cache):
        storages.append(k.untyped_storage().data_ptr())
        runs = (
            zip(*(cache[f"cache_{name}"] for name in ("batch_idx", "leftpad", "seqlens")), strict=True)
            if cache
            else [(i, 0, None) for i in range(len(q))]
        )
        found = [attend(row, k[i, a:b], v[i, a:b], softmax_scale) for row, (i, a, b) in zip(q, runs, strict=True)]
        return tuple(map(torch.stack, zip(*found, strict=True)))

    def varlen_func(*given, softmax_scale, return_attn_probs):
        return *varlen_attn(*given, scale=softmax_scale, return_aux=return_attn_probs, enable_gqa=True), None

    flash_attn = SimpleNamespace(
        __spec__=ModuleSpec("flash_attn", None),
        flash_attn_with_kvcache=with_kvcache,
        flash_attn_varlen_func=varlen_func,
    )
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    monkeypatch.setattr(_attention_libraries._varlen(), "varlen_attn", varlen_attn)
    monkeypatch.setattr(_attention_libraries, "_is_on_a_gpu", lambda x: True)
    with launching():  # which forgets these routes afterwards
        yield storages


@pytest.mark.parametrize("name", ["varlen", "flash-attn"])
@pytest.mark.parametrize("workload", RINGS, ids=str)
def test_a_ring_is_read_in_place(stand_ins, name, workload):
    with kinetrope.backend(name):
        assert check(workload.build(Filler(torch.device("cpu"), torch.float16))).accuracy.passed
    assert len(stand_ins) >= 3


@pytest.mark.parametrize("name", ["varlen", "flash-attn"])
def test_the_library_is_given_the_rings_own_memory(stand_ins, name):
    ring, x = ops.RingKV(4, 2, 2, 16, dtype=torch.float16), Maker(torch.float16)(1, 2, 2, 16)
    with kinetrope.backend(name):
        ops.ring_attention(x, x, x, ring)
    assert stand_ins[1:] == [ring._keys.untyped_storage().data_ptr()] * 2


@pytest.mark.parametrize("name", ["varlen", "flash-attn"])
@pytest.mark.parametrize("backward", [False, True])
def test_spans_with_no_keys_and_tokens_in_no_span_give_zeros(stand_ins, name, backward):
    make, bounds, k_bounds = Maker(torch.float16), [0, 3, 5, 9], [0, 4, 4, 11]

    spans = {"cu_seqlens": torch.tensor(bounds), "cu_seqlens_k": torch.tensor(k_bounds)}
    op = partial(ops.varlen_attention, **spans, max_seqlen=4, max_seqlen_k=7, return_lse=True)
    plain = partial(formulas.varlen_attention, bounds=bounds, k_bounds=k_bounds, return_lse=True)
    inputs = [make(10, 4, 16), make(11, 2, 16), make(11, 2, 16)]
    with kinetrope.backend(name):
        assert all(each.passed for each in compare(finite(op), finite(plain), inputs, backward=backward))
    assert len(stand_ins) == 1


@pytest.mark.parametrize("name", ["varlen", "flash-attn"])
def test_a_library_serves_a_compiled_call_with_gradients(stand_ins, name):
    torch.compiler.reset()
    problem = RINGS[3].build(Filler(torch.device("cpu"), torch.float16))
    compiled = torch.compile(problem.op, fullgraph=True, backend="aot_eager")
    with kinetrope.backend(name):
        assert all(each.passed for each in compare(compiled, problem.formula, problem.inputs, backward=True))
    assert len(stand_ins) == 3


def test_a_flash_attn_without_our_functions_is_absent(stand_ins, monkeypatch):
    monkeypatch.delattr(sys.modules["flash_attn"], "flash_attn_with_kvcache")
    with kinetrope.backend("flash-attn"), pytest.raises(ValueError, match="lacks the functions of flash-attn 2"):
        check(RINGS[0].build(Filler(torch.device("cpu"), torch.float16)))


@pytest.mark.gpu
@pytest.mark.parametrize("workload", RINGS, ids=str)
def test_torchs_real_kernel(workload):
    with kinetrope.backend("varlen"):
        assert check(workload.build(Filler(torch.device("cuda"), torch.bfloat16))).accuracy.passed


@pytest.mark.gpu
@pytest.mark.parametrize("backward", [False, True])
def test_cudnns_real_kernel(backward):
    problem = Dense(131, 259, 4, 2, 64, batch=2).build(Filler(torch.device("cuda"), torch.bfloat16))
    if not serves("cudnn", problem):
        pytest.skip("torch does not allow cuDNN here")
    with kinetrope.backend("cudnn"):
        assert check(problem, backward).accuracy.passed
