"""The Hopper kernel's results. No interpreter runs it, so these need a GPU of sm_90."""

from dataclasses import replace
from functools import partial
from itertools import accumulate

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.kernels.attention.tiles import HOPPER_TILES, HopperTile
from kinetrope.runtime.context import targeting, watching
from kinetrope.runtime.launch import poisoning, recording
from kinetrope.runtime.tiles import TileChoice
from tests import formulas
from tests.ops.oracles import History, finite, over_spans, stale_ring
from tests.ops.support import (
    H100,
    NEVER_SPLITTING,
    SPLITTING,
    Maker,
    assert_accurate,
    assert_same,
    judge,
    lay_out,
    names_of,
)

pytestmark = pytest.mark.gpu
halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
split_or_not = pytest.mark.parametrize("target", [NEVER_SPLITTING, SPLITTING], ids=["whole", "split"])
with_lse = partial(ops.attention, return_lse=True), partial(formulas.attention, return_lse=True)


@pytest.fixture(autouse=True)
def launched():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    with kinetrope.backend("hopper"), poisoning(), recording() as launches:
        yield launches
    assert "attention_hopper_kernel" in names_of(launches) and "attention_kernel" not in names_of(launches)


@pytest.fixture
def make():
    return Maker(torch.bfloat16, device="cuda")


@split_or_not
@pytest.mark.parametrize("head_dim", HOPPER_TILES)
def test_every_head_size_with_grouped_heads_and_ragged_ends(head_dim, target, make):
    with targeting(target):
        assert_accurate(*with_lse, [make(2, 47, 3, head_dim), make(2, 530, 1, head_dim), make(2, 530, 1, head_dim)])


@pytest.mark.parametrize("keys", [0, 1, 127, 128, 129, 256])
def test_keys_at_the_edges_of_a_tile(keys):
    make = Maker(torch.float16, device="cuda")
    assert_accurate(*map(finite, with_lse), [make(1, 129, 1, 64), make(1, keys, 1, 64), make(1, keys, 1, 64)])


@pytest.mark.parametrize("layout", ["fused", "transposed", "offset", "gaps"])
def test_views_with_nan_all_around(layout):
    make = Maker(torch.bfloat16, layout, "cuda")
    for _ in range(2):  # the second call goes straight to the binary
        assert_accurate(
            ops.attention, formulas.attention, [make(2, 9, 2, 64), make(2, 140, 2, 64), make(2, 140, 2, 64)]
        )


def test_queries_need_no_strides_that_tma_takes(make):
    q = lay_out(make(2, 9, 2, 64), "padded")
    assert_accurate(ops.attention, formulas.attention, [q, make(2, 20, 2, 64), make(2, 20, 2, 64)])


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_any_scale(scale, make):
    inputs = [make(1, 5, 1, 64), make(1, 140, 1, 64), make(1, 140, 1, 64)]
    assert_accurate(*(partial(function, scale=scale) for function in with_lse), inputs)


@halves
@split_or_not
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_32_bits_pick_the_best_key(sign, target, dtype):
    make = Maker(dtype, device="cuda")
    q, k, v = make(1, 3, 1, 64).abs() * 2**13, make(1, 530, 1, 64).abs() * 2**13 * sign, make(1, 530, 1, 64)
    with targeting(target):
        found = ops.attention(q, k, v)
    assert_same(found[0, :, 0], v[0, (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(1), 0])


@split_or_not
def test_spans_shorter_than_a_tile_keep_their_neighbours_nan_out(target, make):
    lengths, k_lengths = [1, 0, 3, 130, 5, 40], [2, 7, 0, 520, 1, 127]
    bounds, k_bounds = [0, *accumulate(lengths)], [0, *accumulate(k_lengths)]
    q, k, v = make(bounds[-1] + 3, 2, 96), make(k_bounds[-1] + 9, 1, 96), make(k_bounds[-1] + 9, 1, 96)
    for x in (k, v):
        x[k_bounds[1] : k_bounds[2]] = x[k_bounds[-1] :] = torch.nan  # a span with no queries, and no span
    spans = {"cu_seqlens": make.integers(bounds), "cu_seqlens_k": make.integers(k_bounds, torch.int32)}
    op = partial(ops.varlen_attention, **spans, max_seqlen=130, max_seqlen_k=520, return_lse=True)
    with targeting(target):
        plain = partial(over_spans, bounds=bounds, k_bounds=k_bounds, return_lse=True)
        assert_accurate(finite(op), finite(plain), [q, k, v])


@split_or_not
@pytest.mark.parametrize(("tokens", "head_dim"), [(7, 64), (128, 128), (150, 96)])
def test_a_ring_with_every_option(tokens, head_dim, target, make):
    ring = stale_ring(5, tokens, 1, head_dim, streams=3, sink=1, spare=2, dtype=make.dtype, device="cuda")
    history, ids, at = History(ring).fill(make, [9, 1, 4]), [2, -1, 0, 1], [4, 0, 7, 1]
    inputs = [make(4, 9, 2, head_dim), *make(2, 4, tokens + 3, 1, head_dim), make(4, 9, 2, head_dim)]

    def op(q, k, v, sink_q):
        given = {"stream_ids": make.integers(ids), "at": make.integers(at), "sink_q": sink_q}
        return ops.ring_attention(q, k, v, ring, extra=3, return_lse=True, **given)

    with targeting(target):
        assert_accurate(op, partial(history.attention, ids=ids, at=at, extra=3, return_lse=True), inputs)


@split_or_not
def test_a_row_whose_frames_are_gone_is_nan(target, make):
    ring = stale_ring(4, 150, 1, 64, streams=2, dtype=make.dtype, device="cuda")
    History(ring).fill(make, [9, 5])
    x = make(2, 150, 1, 64)
    with targeting(target):
        found = ops.ring_attention(x[:, :2], x, x, ring, at=make.integers([5, 5]))
    assert found[0].isnan().all() and found[1].isfinite().all()


def test_one_graph_serves_every_step(make):
    ring = stale_ring(4, 50, 1, 64, sink=1, dtype=make.dtype, device="cuda")
    history, (q, k, v) = History(ring), make(3, 1, 50, 1, 64)
    ops.ring_attention(q, k, v, ring)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.ring_attention(q, k, v, ring)
    for _ in range(8):
        for x in (q, k, v):
            x.copy_(make(*x.shape))
        graph.replay()
        assert judge(out, history.attention(q, k, v), history.attention(q.double(), k.double(), v.double())).passed
        ring.append(k, v)
        history.append(k, v)


def test_a_samples_bits_do_not_depend_on_its_place(make, launched):
    q, k, v = make(2, 140, 3, 64), make(2, 520, 3, 64), make(2, 520, 3, 64)
    with targeting(replace(H100, processors=10)):
        assert_same([x.flip(0) for x in with_lse[0](q.flip(0), k.flip(0), v.flip(0))], with_lse[0](q, k, v))
    assert launched[0].arguments["whole"] and launched[0].arguments["splits"] > 1


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(axis, make):
    memory, strides = torch.empty(2**31 + 2**14, dtype=make.dtype, device="cuda"), [576, 192, 64, 1]
    strides[axis] = 2**30 + 1024
    x = memory.as_strided((3, 3, 3, 64), strides).copy_(make(3, 3, 3, 64))
    assert_same(ops.attention(x, x, x), ops.attention(*[x.contiguous()] * 3))


def test_a_ring_beyond_32_bits(make):
    ring = ops.RingKV(2**17, 2, 1, 64, streams=129, dtype=make.dtype, device="cuda")
    ids, (q, k, v) = make.integers([128]), make(3, 1, 2, 1, 64)
    ring.append(v, k, stream_ids=ids)

    def plain(q, k, v):
        return formulas.attention(q, torch.cat([v, k], 1), torch.cat([k, v], 1))

    assert_accurate(partial(ops.ring_attention, ring=ring, stream_ids=ids), plain, [q, k, v])


@pytest.mark.parametrize("bad", [-2, 1000, 2**31 - 1, -(2**63)])
def test_bad_indices_reach_outside_no_tensor(bad, make):
    ring, x = stale_ring(3, 5, 1, 64, dtype=make.dtype, device="cuda"), make(1, 5, 1, 64)
    assert_same(ops.ring_attention(x, x, x, ring, stream_ids=make.integers([bad])), ops.attention(x, x, x))
    ops.varlen_attention(x[0], x[0], x[0], make.integers([0, bad, 5]), 5)
    torch.cuda.synchronize()


@pytest.mark.parametrize("bound", [None, 8.0])
@pytest.mark.parametrize(
    "tile", [HopperTile(5, take_turns=False), HopperTile(4, overlap=False), HopperTile(4, emulated=2)], ids=str
)
def test_the_schedules_that_tune_tries(tile, bound, make):
    inputs = [make(1, 70, 1, 64), make(1, 900, 1, 64), make(1, 900, 1, 64)]
    with targeting(NEVER_SPLITTING), watching(TileChoice, lambda choice, usual: tile):
        assert_accurate(partial(with_lse[0], score_bound=bound), with_lse[1], inputs)
        for key in (10, 11, 12, 13):  # neighbours take turns at the polynomial
            spoiled = inputs[1].index_fill(1, make.integers([key * 2 + 1]), torch.nan)
            assert ops.attention(inputs[0], spoiled, inputs[2], score_bound=bound).isnan().all()


def test_under_torch_compile_and_with_gradients(make):
    torch.compiler.reset()
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager", dynamic=True)
    for keys in (40, 150):
        inputs = [make(2, 20, 2, 64), make(2, keys, 2, 64), make(2, keys, 2, 64)]
        assert_accurate(compiled, formulas.attention, inputs, backward=True)
