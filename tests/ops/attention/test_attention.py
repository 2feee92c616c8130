from functools import partial
from itertools import accumulate

import pytest
import torch
from hypothesis import given, strategies as st

from kinetrope import ops
from kinetrope.runtime.context import targeting
from tests import formulas
from tests.ops.oracles import over_spans
from tests.ops.support import (
    DTYPES,
    H100,
    NEVER_SPLITTING,
    ROUTES,
    SPLITTING,
    Maker,
    assert_accurate,
    assert_same,
    dtypes,
    examples,
    judge,
    matmul_precision,
    names_of,
    route,
    targets,
)

heads = st.sampled_from([(2, 1), (1, 1), (2, 2), (3, 1), (4, 2)])
head_dims = st.sampled_from([16, 8, 24, 72, 96])
options = st.fixed_dictionaries(
    {"scale": st.sampled_from([None, 0.05, 0.0, -0.1]), "causal_block": st.sampled_from([None, 1, 3, 32, 1000])}
)
tilings = pytest.mark.parametrize("target", [NEVER_SPLITTING, SPLITTING], ids=["whole", "split"])


def check(q, k, v, backward=False, **options):
    op, formula = (partial(function, **options) for function in (ops.attention, formulas.attention))
    assert_accurate(op, formula, [q, k, v], backward=backward)


def check_varlen(make, qkv, lengths, k_lengths=None, backward=False, index_dtype=torch.int32, hints=None, **options):
    bounds, k_bounds = ([0, *accumulate(spans)] for spans in (lengths, k_lengths or lengths))
    given = {"cu_seqlens": make.integers(bounds, index_dtype), "max_seqlen": max(lengths, default=0), **(hints or {})}
    if k_lengths:
        given["cu_seqlens_k"] = make.integers(k_bounds, index_dtype)
    op = partial(ops.varlen_attention, **given, **options)
    formula = partial(over_spans, bounds=bounds, k_bounds=k_bounds, **options)
    assert_accurate(op, formula, qkv, backward=backward)


@examples(40)
@given(data=st.data(), dtype=dtypes, heads=heads, head_dim=head_dims, options=options, target=targets)
def test_any_shape_layout_and_dtype(data, dtype, heads, head_dim, options, target, backend):
    make, batch = Maker.drawing(data, dtype), data.draw(st.sampled_from([1, 2, 0]))
    queries, keys = (data.draw(st.sampled_from([5, 0, 1, 17, 33, 64, 70])) for _ in range(2))
    q, k, v = make(batch, queries, heads[0], head_dim), *(make(batch, keys, heads[1], head_dim) for _ in "kv")
    with targeting(target):
        check(q, k, v, **options)


@pytest.mark.parametrize("name", ROUTES)
@examples(25)
@given(data=st.data(), dtype=dtypes, heads=heads, head_dim=head_dims, options=options, target=targets)
def test_varlen_of_any_shape_layout_and_dtype(name, data, dtype, heads, head_dim, options, target):
    make, draw, length = Maker.drawing(data, dtype), data.draw, st.sampled_from([5, 0, 1, 16, 33])
    lengths = draw(st.lists(length, max_size=4))
    k_lengths = draw(st.none() | st.tuples(*[length] * len(lengths)))
    spare = draw(st.sampled_from([0, 3]))
    q = make(sum(lengths) + spare, heads[0], head_dim)
    k, v = (make(sum(k_lengths or lengths) + spare, heads[1], head_dim) for _ in "kv")
    hints = {"max_seqlen": max(lengths, default=0) + draw(st.sampled_from([0, 200]))}
    if k_lengths and draw(st.booleans()):
        hints["max_seqlen_k"] = max(k_lengths)
    index_dtype = draw(st.sampled_from([torch.int32, torch.int64]))
    with route(name, target):
        check_varlen(make, [q, k, v], lengths, k_lengths, index_dtype=index_dtype, hints=hints, **options)


@pytest.mark.parametrize("head_dim", [8, 40, 56, 80, 128, 136, 200, 256])
def test_head_sizes(head_dim, backend):
    make = Maker()
    check(make(1, 5, 2, head_dim), make(1, 19, 1, head_dim), make(1, 19, 1, head_dim))


@pytest.mark.parametrize(
    ("queries", "keys", "causal_block", "seen"),
    [
        (3, 3, 1, [1, 2, 3]),
        (2, 5, 1, [4, 5]),
        (4, 2, 1, [0, 0, 1, 2]),
        (5, 7, 3, [3, 6, 6, 6, 7]),
        (4, 2, 8, [0, 0, 2, 2]),
    ],
)
def test_which_keys_each_query_sees(queries, keys, causal_block, seen, backend):
    q, k, v = torch.zeros(1, queries, 1, 8), torch.zeros(1, keys, 1, 8), torch.eye(keys, 8).view(1, keys, 1, 8)
    out = ops.attention(q, k, v, causal_block=causal_block)[0, :, 0]
    assert torch.equal(out > 0, torch.arange(8) < torch.tensor(seen)[:, None])


@tilings
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("queries", "keys", "causal_block"), [(3, 1100, None), (135, 270, 1), (290, 260, 24)])
def test_many_tiles(queries, keys, causal_block, dtype, target, launches):
    make = Maker(dtype)
    with targeting(target):
        check(make(1, queries, 1, 16), make(1, keys, 1, 16), make(1, keys, 1, 16), causal_block=causal_block)
    if queries == 3:
        assert ("attention_merge_kernel" in names_of(launches)) == (target is SPLITTING)


def test_a_causal_mask_over_tiles_of_grouped_heads(launches):
    make = Maker()
    with targeting(NEVER_SPLITTING):
        check(make(1, 70, 3, 16), make(1, 70, 1, 16), make(1, 70, 1, 16), causal_block=1)


@tilings
def test_varlen_with_many_tiles(target, launches):
    make = Maker()
    with targeting(target):
        check_varlen(make, [make(110, 2, 16), make(330, 1, 16), make(330, 1, 16)], [33, 0, 64, 5], [200, 9, 0, 100])
    assert ("attention_merge_kernel" in names_of(launches)) == (target is SPLITTING)


def test_few_queries_split_their_keys_on_a_real_card(launches):
    q, k = (torch.empty(1, length, heads, 128, device="meta").bfloat16() for length, heads in ((32, 16), (32768, 4)))
    with targeting(H100):
        ops.attention(q, k, k)
    assert launches[0].programs >= H100.processors // 2


@tilings
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_beyond_the_range_of_exp(sign, target, backend):
    """Whole numbers, so that the scores are exact and only the softmax is judged."""
    make = Maker()
    q, k = sign * (make(1, 8, 1, 8).abs().round() + 4), (make(1, 300, 1, 8) * 3).abs().round() + 8
    with targeting(target):
        check(q.bfloat16(), k.bfloat16(), make(1, 300, 1, 8).bfloat16(), scale=1.0)


@tilings
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_past_32_bits_pick_the_best_key(sign, dtype, device, target, launches):
    """Whatever the rounding of a row's highest score. Rows of every size share a tile."""
    make = Maker(dtype, device=device)
    q, k, v = make(1, 24, 1, 16), make(1, 300, 1, 16), make(1, 300, 1, 16)
    q[..., 1:], k[..., 1:] = 0, 0
    q[0, :, 0, 0] = sign * torch.logspace(1, 4.7, 24)
    k[0, :, 0, 0] = 4e4
    k[0, [5, 140], 0, 0] += sign * make.place(torch.tensor([1e3, 2e3], dtype=dtype))
    for causal_block in (None, 1):
        with targeting(target):
            out = ops.attention(q, k, v, causal_block=causal_block, scale=4.0)
        oracle = formulas.attention(q.double(), k.double(), v.double(), causal_block=causal_block, scale=4.0)
        assert judge(out, oracle.to(dtype), oracle).passed


@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize("causal_block", [None, 1])
def test_a_query_with_no_keys_gives_zeros_and_finite_gradients(name, causal_block):
    make = Maker()
    qkv = [make(30, 2, 8), make(16, 2, 8), make(16, 2, 8)]
    with route(name):
        for backward in (False, True):
            check_varlen(make, qkv, [6, 12, 9], [0, 7, 9], backward, causal_block=causal_block)
            check(*(x[None] for x in qkv), backward, causal_block=causal_block)
            check(qkv[0][None], *(x[None, :0] for x in qkv[1:]), backward, causal_block=causal_block)


@pytest.mark.parametrize("name", ROUTES)
def test_nan_stays_in_its_own_span(name):
    make = Maker()
    qkv, bounds = [make(14, 2, 8) for _ in "qkv"], make.integers([0, 3, 8, 12])
    with route(name):
        expected = ops.varlen_attention(*qkv, bounds, 5)
        for x in qkv:
            x[3:8] = x[12:] = torch.nan
        out = ops.varlen_attention(*qkv, bounds, 5)
    assert_same([out[:3], out[8:12], out[12:]], [expected[:3], expected[8:12], torch.zeros(2, 2, 8)])


@pytest.mark.parametrize("name", ["auto", *ROUTES])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [1, 15, 32])
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.in_turn("dtype", name="triton")
def test_a_query_that_is_not_finite_gives_nan_in_its_own_row(junk, keys, dtype, name):
    make = Maker(dtype)
    q, k, v = make(1, keys, 4, 8), make(1, keys, 2, 8).abs(), make(1, keys, 2, 8)
    q[0, -1, 2, 0] = junk
    expected = (~q.isfinite()).any(-1, keepdim=True).expand(q.shape)
    with route(name):
        for options in ({}, {"causal_block": 1}):
            assert ops.attention(q, k, v, **options).isnan().equal(expected)
            packed = ops.varlen_attention(q[0], k[0], v[0], make.integers([0, keys]), keys, **options)
            assert packed.isnan().equal(expected[0])
        for queries in (slice(None), slice(-1, None)):
            ring = ops.RingKV(2, keys, 2, 8, dtype=dtype)
            assert ops.ring_attention(q[:, queries], k, v, ring).isnan().equal(expected[:, queries])


@pytest.mark.parametrize("scale", [0.0, -0.3, 2])
def test_any_scale_has_its_gradient(scale, backend):
    make = Maker()
    check(*(make(2, 9, 2, 8) for _ in "qkv"), backward=True, scale=scale)


@pytest.mark.parametrize("setting", ["ieee", "tf32"])
def test_float32_follows_the_tf32_setting(setting, launches):
    x = torch.randn(1, 4, 1, 8)
    ops.attention(x, x, x)
    with matmul_precision(setting):
        ops.attention(x, x, x)
        ops.varlen_attention(x[0], x[0], x[0], torch.tensor([0, 4]), 4)
        ops.ring_attention(x, x, x, ops.RingKV(2, 4, 1, 8))
    assert [launch.arguments["FORM"].precision for launch in launches] == ["ieee"] + [setting] * 3
