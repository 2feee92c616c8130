"""The functions read no device data, and so fit in one graph."""

import pytest
import torch
from torch.testing import assert_close

import kinetrope
from kinetrope.ops import compat
from tests.ops.compat import plain
from tests.ops.compat.plain import int32
from tests.ops.support import judge


def everything(x, cos, sin, offsets, spans, grids, freqs, start):
    longest = spans.diff().max()
    x = compat.apply_rotary_emb(x, cos, sin, seqlen_offsets=1)
    x = compat.apply_rotary_emb(x, cos, sin, True, True, offsets)
    x = compat.causal_rope_apply(compat.rope_apply(x, grids, freqs), grids, freqs, start)
    x = compat.apply_rotary_emb_kv_(torch.stack([x, x], 2), cos, sin, seqlen_offsets=offsets).sum(2)
    x = compat.flash_attention(x, x, x, k_lens=offsets, window_size=(2, 1), dtype=x.dtype)
    cache = x.detach().repeat(1, 2, 1, 1)
    x = x + compat.flash_attn_with_kvcache(x, cache, cache.clone(), x, x, cos, sin, offsets, causal=True)
    x = compat.flash_attn_func(x, x[:, 1:, :1], x[:, :-1, 1:], causal=True, deterministic=x.is_cpu).flatten(0, 1)
    x = compat.apply_rotary_emb(x, cos, sin, seqlen_offsets=offsets, cu_seqlens=spans, max_seqlen=longest)
    return compat.flash_attn_varlen_func(x, x, x, spans, spans, 8, longest, causal=True)


def arguments(first=4):
    spans, grids = int32(0, first, 12), torch.tensor([[1, 2, 3], [first - 3, 1, 2]])
    freqs = torch.polar(torch.ones(9, 6).double(), torch.randn(9, 6).double())
    return [torch.randn(2, 6, 2, 12), *plain.tables(12, 4), int32(first, 1), spans, grids, freqs, torch.tensor(first)]


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_tensors_that_have_no_data(name):
    with kinetrope.backend(name):
        assert everything(*(x.to("meta") for x in arguments())).shape == (12, 2, 12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [pytest.param("torch", marks=pytest.mark.thorough), "triton", pytest.param("cpu", marks=pytest.mark.thorough)],
    indirect=True,
)
def test_one_graph_serves_any_values(backend):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for first, stance in ((4, "default"), (6, "fail_on_recompile")):
        x, *others = arguments(first)
        x.requires_grad_()
        with torch.compiler.set_stance(stance):
            found, expected = compiled(x, *others), everything(x, *others)
        with kinetrope.backend("torch"):
            oracle = everything(*(each.double() if each.is_floating_point() else each for each in (x, *others)))
        assert judge(found, expected, oracle).passed
        weights = torch.randn_like(found)
        assert judge(*(torch.autograd.grad(y, x, weights.to(y))[0] for y in (found, expected, oracle))).passed


@pytest.mark.gpu
def test_a_cuda_graph(launches):
    inputs, later = ([x.cuda() for x in arguments(first)] for first in (4, 6))
    everything(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = everything(*inputs)
    for x, values in zip(inputs, later, strict=True):
        x.copy_(values)
    graph.replay()
    assert_close(out, everything(*later))
