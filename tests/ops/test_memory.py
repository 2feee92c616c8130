"""Where the kernels read and write: inside their arguments, with no race, however large the offsets."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.runtime.context import targeting
from kinetrope.runtime.offline.tracer import AccessError, tracing
from kinetrope.runtime.targets import TARGETS
from tests import formulas
from tests.ops import oracles
from tests.ops.calls import NAMES, build, every_call
from tests.ops.oracles import over_spans
from tests.ops.support import H100, SPLITTING, Maker, assert_accurate, assert_same, names_of, route, unreadable

BAD = [
    -2,
    4,
    2**31 - 1,
    *(pytest.param(n, marks=pytest.mark.thorough) for n in (1000, -(2**31), 2**32, 2**63 - 1)),
    -(2**63),
]


def check_traced(call, target):
    with targeting(target):
        traffic = call.check(traced=True)
        if "attention" not in call.function.__name__:  # whose backward is torch's
            traffic += call.check(traced=True, backward=True)
    filled = [t for t in traffic if t.argument.startswith("out")]
    assert filled and all(t.written == t.distinct_written == t.size for t in filled), "each output is written once"
    assert not any(t.written for t in traffic if not t.argument.startswith("out"))


@every_call
def test_every_access_is_in_bounds_and_free_of_races(name, launches):
    check_traced(build(name, n=5, layout="padded"), H100)


@pytest.mark.thorough
@every_call
@pytest.mark.parametrize("target", TARGETS)
def test_the_tiles_of_every_architecture(name, target, launches):
    check_traced(build(name, n=23, dtype=torch.bfloat16, layout="fused"), TARGETS[target])


@pytest.mark.parametrize("name", ["rope-head_norm", "rope-token_norm", "residual_adaln", "downsample", "pixel_shuffle"])
def test_many_programs(name, launches):
    # Narrow warps shrink every tile, so that a small input takes several.
    check_traced(build(name, n=11, layout="fused"), replace(H100, warp_size=4))
    assert max(launch.programs for launch in launches) > 3


def test_sums_over_long_groups_are_split(launches):
    make = Maker()
    for index in (None, make.index(2, 300)):
        op, formula = (partial(function, index=index) for function in (ops.adaln, formulas.adaln))
        with targeting(H100):
            assert_accurate(op, formula, [make(300, 136), make(2, 136), make(2, 136)], backward=True, traced=True)
        assert launches[-1].arguments["splits"] > 1


def test_split_keys(launches):
    make = Maker(layout="padded")
    q, k, v = make(1, 3, 2, 24), make(1, 700, 1, 24), make(1, 700, 1, 24)
    history = oracles.History(oracles.stale_ring(20, 35, 1, 24, sink=2)).fill(make, [25])
    bounds = [0, 1, 2], [0, 40, 300]
    check = partial(assert_accurate, traced=True)
    with targeting(SPLITTING):
        check(ops.attention, formulas.attention, [q, k, v])
        check(partial(ops.ring_attention, ring=history.ring), history.attention, [q, k[:, :35], v[:, :35]])
        check(
            lambda *qkv: ops.varlen_attention(*qkv, torch.tensor(bounds[0]), 1, cu_seqlens_k=torch.tensor(bounds[1])),
            lambda *qkv: over_spans(*qkv, *bounds),
            [q[0], k[0, :301], v[0, :301]],
        )
    assert [launch.name for launch in launches].count("attention_merge_kernel") == 3


@pytest.mark.parametrize(("sink", "dilation", "frames"), [(0, 1, 1), (0, 1, 13), (2, 1, 13), (1, 3, 13)])
def test_appending_writes_each_slot_once(sink, dilation, frames, launches):
    make = Maker(layout="padded")
    history = oracles.History(oracles.stale_ring(5, 7, 3, 24, streams=3, sink=sink, dilation=dilation))
    k, v, ids = make(4, 7 * frames, 3, 24), make(4, 7 * frames, 3, 24), [-1, 2, -1, 0]
    history.fill(make, [0, 1, 6])
    with targeting(H100), tracing() as traffic:
        history.ring.append(k, v, stream_ids=make.integers(ids))
    history.append(k, v, ids)
    assert names_of(launches) == {"ring_append_kernel", "ring_advance_kernel"}
    assert all(t.written == t.distinct_written for t in traffic)
    assert_accurate(partial(ops.ring_attention, ring=history.ring), history.attention, [k[:3, :7]] * 3)


def spread_out(axis):
    """Puts the last entry along `axis` beyond 2³¹ elements, by strides that fit 32 bits. Few pages are touched."""

    def arrange(x):
        if x.dim() <= axis + 1 or x.shape[axis] < 3 or not x.is_floating_point():
            return x
        strides = list(x.stride())
        strides[axis] = (2**31 // (x.shape[axis] - 1) + 1024) // 16 * 16
        return torch.empty_strided(x.shape, strides, dtype=x.dtype).copy_(x)

    return arrange


@pytest.mark.parametrize("name", [name for name in NAMES if "channels_last" not in name])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.in_turn("axis")
def test_offsets_beyond_32_bits(name, axis, launches):
    call = build(name, n=1, dtype=torch.bfloat16, layout=spread_out(axis))

    def with_far_gradients(*tensors):
        outputs = call.op(*tensors)
        for y in outputs:
            y.register_hook(spread_out(axis))
        return outputs

    call.check(traced=True)
    if "attention" not in name:
        assert_accurate(with_far_gradients, call.plain, call.tensors, backward=True, traced=True)


def test_a_ring_beyond_32_bits(launches):
    make, ring = Maker(torch.bfloat16), ops.RingKV(2**20, 2, 2, 256, streams=3, dtype=torch.bfloat16)
    history = oracles.History(ring).fill(make, [0, 0, 3])
    op = partial(ops.ring_attention, ring=ring, stream_ids=torch.tensor([2]))
    assert_accurate(op, partial(history.attention, ids=[2]), [make(1, 2, 2, 256) for _ in "qkv"])


@pytest.mark.parametrize("name", ["rope-token_norm", "adaln-indexed", "downsample-cells"])
def test_more_than_65535_tokens(name, backend):
    build(name, n=1825 if name.startswith("down") else 13109).check()


def test_more_than_65535_keys(backend):
    make = Maker()
    assert_accurate(ops.attention, formulas.attention, [make(1, n, 1, 8) for n in (2, 65_537, 65_537)])


@pytest.mark.parametrize("name", ["unreadable", "triton"])
@pytest.mark.parametrize("bad", BAD)
class TestUncheckedValues:
    """On a GPU nobody checks them. The tracer raises at a stray access, and so does torch's indexing on a CPU."""

    @pytest.fixture(autouse=True)
    def unchecked(self, name):
        with route(name, H100) as launched, unreadable(), tracing():
            yield
        assert bool(launched) == (name == "triton")

    def test_index(self, bad):
        call = build("residual_adaln", n=1)
        expected = call.op()
        call.others["index"][1, 1] = bad
        outputs = call.op(*call.leaves())
        outputs[1].sum().backward()
        assert_same([y[::2] for y in outputs], [y[::2] for y in expected])

    def test_rows(self, bad):
        call = build("downsample", n=1)
        expected = call.op()[0]
        call.others["rows"][0] = bad if bad != 4 else 36
        assert_same(call.op()[0][1:], expected[1:])

    def test_stream_ids(self, bad):
        call = build("ring_attention", n=1)
        ring, ids, k = call.others["ring"], call.others["stream_ids"], call.inputs["k"][:, :2]
        expected = call.op()
        ids[1] = bad
        assert_same(call.op(), expected)
        ring.append(k, k, stream_ids=ids)
        assert ring.clock.tolist() == [4, 0, 13]
        ring.reset(ids[1:])
        assert ring.clock.tolist() == [0, 0, 13]

    @pytest.mark.parametrize(("argument", "place"), [("cu_seqlens", 0), ("cu_seqlens", 2), ("cu_seqlens_k", 3)])
    def test_cu_seqlens(self, bad, argument, place):
        x = torch.ones(9, 1, 8)
        bounds = {key: torch.tensor([0, 2, 5, 8]) for key in ("cu_seqlens", "cu_seqlens_k")}
        attend = partial(ops.varlen_attention, x, x, x, max_seqlen=3, causal_block=1, **bounds)
        assert attend()[:8].all()
        bounds[argument][place] = bad
        try:
            attend()
        except AccessError as error:
            assert "another program" in str(error)  # spans that overlap may race, within the output


@pytest.mark.parametrize("bad", [0, 2**40, -(2**40)])
def test_the_gradient_of_unchecked_rows_stays_in_bounds(bad, launches):
    x, rows = torch.randn(4, 8, requires_grad=True), torch.tensor([bad, 1, 2, 3 if bad <= 0 else 0])
    with unreadable(), tracing():
        ops.pixel_shuffle_downsample(x, [(2, 2)], rows=rows).sum().backward()
    assert x.grad[1:3].eq(1).all()


@pytest.mark.parametrize("clock", [-5, -(2**63), 2**62])
def test_a_clock_that_was_overwritten_stays_in_bounds(clock):
    ring, x = ops.RingKV(5, 2, 1, 8, sink=1, dilation=2), torch.randn(1, 4, 1, 8)
    with kinetrope.backend("triton"), tracing() as traffic:
        ring.clock.fill_(clock)
        ops.ring_attention(x, x, x, ring)
        ring.append(x, x)
    assert traffic
