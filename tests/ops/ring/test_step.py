"""`ring_step`, and the CPU's attention for one token."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, strategies as st
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import kinetrope
from kinetrope import ops
from kinetrope.runtime.dispatch import Op
from kinetrope.runtime.launch import recording
from tests.ops.oracles import History, stale_ring
from tests.ops.support import Maker, assert_accurate, assert_same, dtypes, examples, lay_out, layouts, names_of, route


def apart(q, k, v, ring, cos, sin, scale=None, **options):
    q, k = ops.rope(q, k, cos, sin, **options)
    out = ops.ring_attention(q, k, v, ring, scale=scale)
    ring.append(k, v)
    return out


def arguments(make, tokens=1, batch=2):
    return make(batch, tokens, 4, 16), make(batch, tokens, 2, 16), make(batch, tokens, 2, 16), *make.table(tokens, 8)


def assert_steps_agree(rings, given, **options):
    q, k, v, cos, sin = given
    assert_same(ops.ring_step(q, k, v, rings[0], cos, sin, **options), apart(q, k, v, rings[1], cos, sin, **options))


def two_rings(*sizes, **options):
    return [ops.RingKV(*sizes or (4, 1), 2, 16, streams=2, **options) for _ in range(2)]


@torch.no_grad()
@pytest.mark.parametrize("storage", [None, torch.int8])
def test_it_gives_the_bits_of_its_three_ops(storage, backend):
    make, rings = Maker(), two_rings(4, 1, sink=1, storage=storage)
    options = {"norm": "head", "q_weight": make(16), "scale": 0.3, "interleaved": True}
    for _ in range(6):
        assert_steps_agree(rings, arguments(make), **options)
    assert_same(*(list(ring.state().values()) for ring in rings))


@torch.no_grad()
def test_a_repeated_step_is_not_checked_again_on_any_ring_of_that_kind(monkeypatch):
    (first, second), (q, k, v, cos, sin) = two_rings(), arguments(Maker())
    with recording() as launched:
        ops.ring_step(q, k, v, first, cos, sin)
        monkeypatch.setattr(Op, "__call__", None)
        ops.ring_step(q, k, v, second, cos, sin)
    assert [each.name for each in launched] == ["rope_tokens", "rope_tokens", "decode_heads", "ring_append_streams"] * 2


@torch.no_grad()
def test_whatever_changes_between_steps_is_noticed():
    rings, make = two_rings(), Maker()
    changes = [{}, {"scale": 2.0}, {"interleaved": True}, {"norm": "head"}, {"norm": "head", "eps": 1.0}]
    for options in [*changes, *({"norm": "head", name: make(16)} for name in ("q_weight", "k_weight"))]:
        assert_steps_agree(rings, arguments(make), **options)
    for other in (arguments(Maker(layout="padded")), arguments(make, tokens=2), arguments(make, batch=1)):
        assert_steps_agree(rings, arguments(make))
        assert_steps_agree(rings, other)
    for others in (two_rings(4, 1, spare=3), two_rings(4, 1, dilation=2), two_rings(4, 1, storage=torch.int8)):
        for _ in range(7):
            assert_steps_agree(rings, arguments(make))
            assert_steps_agree(others, arguments(make))
    q, k, v, cos, sin = arguments(make)
    assert_steps_agree(rings, (q, k, v, cos, sin))
    assert_steps_agree(rings, (q, k, v, cos, sin._neg_view()))
    with pytest.raises(TypeError, match="v must be a tensor"):
        ops.ring_step(q, k, None, rings[0], cos, sin)
    with pytest.raises(TypeError, match="scale must be a number"):
        ops.ring_step(q, k, v, rings[0], cos, sin, scale=[1.0])
    assert rings[0].clock.tolist() == rings[1].clock.tolist()


@pytest.mark.parametrize("context", [partial(kinetrope.backend, "torch"), partial(FlopCounterMode, display=False)])
@torch.no_grad()
def test_so_is_a_backend_or_a_mode_that_wants_plain_pytorch(context):
    rings = two_rings()
    with recording() as launched:
        for entered in (nullcontext, nullcontext, context):
            launched.clear()
            with entered():
                assert_steps_agree(rings, arguments(Maker()))
            assert bool(launched) == (entered is nullcontext)


def test_it_has_both_kinds_of_derivative_and_compiles():
    torch.compiler.reset()
    (q, k, v, cos, sin), found = arguments(Maker()), []
    for function in (ops.ring_step, torch.compile(ops.ring_step, fullgraph=True, backend="aot_eager"), apart):
        ring, leaf = two_rings()[0], q.clone().requires_grad_()
        with torch.no_grad():
            function(k.repeat(1, 1, 2, 1), v, k, ring, cos, sin)
        found.append(torch.autograd.grad(function(leaf, k, v, ring, cos, sin).square().sum(), leaf))
    torch.testing.assert_close(found[:2], [found[2]] * 2)
    with torch.no_grad(), forward_ad.dual_level(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert forward_ad.unpack_dual(ops.ring_step(forward_ad.make_dual(q, q), k, v, ring, cos, sin)).tangent.any()


@examples(40)
@given(data=st.data(), dtype=dtypes, layout=layouts, head_dim=st.sampled_from([8, 64, 72, 256]))
def test_one_tokens_attention_on_a_cpu(data, dtype, layout, head_dim):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    sink, tokens, group, make = draw(0, 2), draw(1, 3, 70), draw(1, 3, 16), Maker(dtype)
    ring = stale_ring(sink + draw(1, 5), tokens, 2, head_dim, streams=3, sink=sink, dilation=draw(1, 2), dtype=dtype)
    history, ids, extra = History(ring).fill(make, [draw(0, 1, 4), 9, 13]), draw([0, 1], [2, -1], [1, 0]), draw(0, 1)
    ring.rewind(2, stream_ids=[1])
    history.rewind(1, 2)
    inputs = [make(2, 1, 2 * group, head_dim), *make(2, 2, draw(0, 1, 2) * tokens + extra, 2, head_dim)]
    options = {"extra": extra, "scale": draw(None, -0.2, 0.0)}
    op = partial(ops.ring_attention, ring=ring, stream_ids=torch.tensor(ids), **options)
    with route("cpu-decode") as launched:
        assert_accurate(op, partial(history.attention, ids=ids, **options), [lay_out(x, layout) for x in inputs])
    assert names_of(launched) == {"decode_heads"}


@pytest.mark.parametrize("key", [0, 17, 200])
def test_it_picks_out_a_huge_score_and_keeps_a_nan(key):
    q, k, v = torch.ones(1, 1, 1, 8), torch.randn(1, 300, 1, 8), torch.randn(1, 300, 1, 8)
    ring = ops.RingKV(1, 300, 1, 8)
    with route("cpu-decode"):
        assert_same(ops.ring_attention(q, k.index_fill(1, torch.tensor([key]), 1e30), v, ring), v[:, key, None])
        assert ops.ring_attention(q, k.index_fill(1, torch.tensor([key]), torch.nan), v, ring).isnan().all()
        assert ops.ring_attention(q * torch.nan, k, v, ring).isnan().all()
