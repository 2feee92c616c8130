"""The vendor route, on stand-ins that keep the libraries' documented contracts, and on a GPU the real ones."""

import json
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.bench import formulas, tune
from kinetrope.bench.accuracy import compare
from kinetrope.bench.verify import check
from kinetrope.bench.workloads.problem import Filler
from kinetrope.bench.workloads.ring import MovedSinks, RingAttention
from kinetrope.kernels.runtime import tuning
from kinetrope.kernels.runtime.launch import launching
from kinetrope.ops import _attention_libraries
from kinetrope.ops._routes import tuned_library
from tests.ops.support import H100, Maker

CARD = replace(H100, gpu="Some Card")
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

    flash_attn = SimpleNamespace(
        __spec__=ModuleSpec("flash_attn", None),
        flash_attn_with_kvcache=with_kvcache,
        flash_attn_varlen_func=lambda *given, softmax_scale: varlen_attn(*given, scale=softmax_scale, enable_gqa=True),
    )
    monkeypatch.setitem(sys.modules, "flash_attn", flash_attn)
    monkeypatch.setattr(_attention_libraries._varlen(), "varlen_attn", varlen_attn)
    return storages


def through(name):
    def observer(op, call, route, plan):
        return next((each.run for each in op.routes.tuned if each.name == name and each.serves(call)), plan)

    return launching(observer=observer)


@pytest.mark.parametrize("name", ["torch", "flash-attn"])
@pytest.mark.parametrize("workload", RINGS, ids=str)
def test_a_ring_is_read_in_place(stand_ins, name, workload):
    with through(name):
        assert check(workload.build(Filler(torch.device("cpu"), torch.float16))).accuracy.passed
    assert len(stand_ins) >= 3


@pytest.mark.parametrize("name", ["torch", "flash-attn"])
def test_the_library_is_given_the_rings_own_memory(stand_ins, name):
    ring, x = ops.RingKV(4, 2, 2, 16, dtype=torch.float16), Maker(torch.float16)(1, 2, 2, 16)
    with through(name):
        ops.ring_attention(x, x, x, ring)
    assert stand_ins[1:] == [ring._keys.untyped_storage().data_ptr()] * 2


@pytest.mark.parametrize("name", ["torch", "flash-attn"])
def test_spans_with_no_keys_and_tokens_in_no_span_give_zeros(stand_ins, name):
    make, bounds, k_bounds = Maker(torch.float16), [0, 3, 5, 9], [0, 4, 4, 11]

    def op(q, k, v):
        return ops.varlen_attention(
            q, k, v, torch.tensor(bounds), 4, cu_seqlens_k=torch.tensor(k_bounds), max_seqlen_k=7
        )

    with through(name):
        inputs = [make(10, 4, 16), make(11, 2, 16), make(11, 2, 16)]
        assert compare(op, lambda *qkv: formulas.varlen_attention(*qkv, bounds, k_bounds), inputs)[0].passed
    assert len(stand_ins) == 1


@pytest.mark.filterwarnings("error")
def test_tune_sweeps_the_routes_last_and_its_file_is_followed(stand_ins, tmp_path, monkeypatch):
    monkeypatch.setenv("KINETROPE_TUNING", str(tmp_path))
    sweep = tune.plan_sweeps(RINGS[:1], CARD)[-1]
    assert [each.route for each in sweep.candidates] == ["triton", "torch", "flash-attn"]

    def chosen(workload):
        found = []
        problem = workload.build(Filler(torch.device("meta"), torch.bfloat16))
        observer = lambda op, call, route, plan: found.append(tuned_library(op.routes, call, CARD)) or plan  # noqa: E731
        with kinetrope.backend("triton"), launching(observer=observer):
            problem.op(*problem.inputs)
        return found[0] and found[0].name

    assert chosen(RINGS[0]) is None
    tune.save(tune.Outcome(sweep.key, sweep.candidates[2], 1.3, {}), CARD)
    assert json.loads(tuning.path_for(CARD.gpu).read_text())["version"] == 1
    assert chosen(RINGS[0]) == "flash-attn"
    assert chosen(replace(RINGS[0], causal_block=1)) is None
    monkeypatch.setattr(_attention_libraries, "find_spec", lambda name: None)
    assert chosen(RINGS[0]) is None


@pytest.mark.gpu
@pytest.mark.parametrize("workload", RINGS, ids=str)
def test_torchs_real_kernel(workload):
    with through("torch"):
        assert check(workload.build(Filler(torch.device("cuda"), torch.bfloat16))).accuracy.passed
