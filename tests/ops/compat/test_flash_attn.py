"""flash-attn's functions keep their meanings."""

from functools import partial

import numpy as np
import pytest
import torch

from kinetrope.ops import compat
from kinetrope.ops.compat import apply_rotary_emb, flash_attn_func, flash_attn_varlen_func
from tests.ops.compat import plain
from tests.ops.compat.plain import ROTARY_CASES, int32
from tests.ops.support import assert_accurate, assert_attention_gradients, assert_same, noting_routes

SPANS = {"cu_seqlens_q": int32(0, 5, 5, 7, 10), "cu_seqlens_k": int32(0, 3, 4, 12, 12)}
varlen = partial(flash_attn_varlen_func, **SPANS, max_seqlen_q=5, max_seqlen_k=8)


def packed(head_dim=16, **options):
    return [torch.randn(tokens, heads, head_dim, **options) for tokens, heads in ((10, 4), (12, 2), (12, 2))]


@pytest.mark.parametrize(("interleaved", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
@pytest.mark.parametrize("case", ROTARY_CASES)
@pytest.mark.in_turn("backend")
def test_rotary(case, interleaved, dtype, backend):
    shape, options = ROTARY_CASES[case]
    cos, sin = plain.tables(12, 3)
    both = [partial(f, cos=cos, sin=sin, interleaved=interleaved, **options) for f in (apply_rotary_emb, plain.rotary)]
    for backward in (False, True):
        assert_accurate(*both, [torch.randn(*shape, 3, 10, dtype=dtype)], backward=backward)


def test_tokens_past_the_last_span_pass_through(backend):
    x = torch.randn(7, 2, 8)
    out = apply_rotary_emb(x, *plain.tables(12, 4), seqlen_offsets=int32(1, 2), cu_seqlens=int32(0, 2, 4), max_seqlen=2)
    assert (out == x).flatten(1).all(1).tolist() == [False] * 4 + [True] * 3


def test_in_place_changes_only_its_view_and_keeps_the_gradient(backend):
    cos, sin = plain.tables(5, 3)

    def in_place(x):
        qkv = x.clone()
        q = qkv[:, :, 0]
        assert apply_rotary_emb(q, cos, sin, inplace=True) is q
        return qkv

    def formula(x):
        return torch.cat([plain.rotary(x[:, :, 0], cos, sin)[:, :, None], x[:, :, 1:]], 2)

    for backward in (False, True):
        assert_accurate(in_place, formula, [torch.randn(2, 5, 3, 2, 8)], backward=backward)


@pytest.mark.parametrize("split", [False, True], ids=["leaf", "split QKV"])
def test_in_place_trains_where_autograd_refuses_a_write(split, backend):
    cos, sin = plain.tables(5, 3)
    given, grad = torch.randn(2, 2, 5, 4, 8)

    def run(rotate):
        leaf = given.clone().requires_grad_()
        whole = leaf * 2 if split else leaf
        parts = whole.chunk(2, 2) if split else [whole]
        out = torch.cat([rotate(part, cos, sin) for part in parts], 2)
        out.backward(grad)
        return out, leaf.grad, whole

    *found, written = run(partial(apply_rotary_emb, inplace=True))
    torch.testing.assert_close(found, run(apply_rotary_emb)[:2])
    assert torch.equal(written, found[0])


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((2, 9), {"seqlen_offsets": 4}, ValueError, "cos must have 13 rows"),
        ((2, 9), {"seqlen_offsets": -1}, ValueError, "seqlen_offsets"),
        ((2, 9), {"seqlen_offsets": int32(0, -1)}, ValueError, "seqlen_offsets"),
        ((2, 9), {"seqlen_offsets": int32(1)}, ValueError, "seqlen_offsets"),
        ((2, 9), {"seqlen_offsets": torch.zeros(2)}, TypeError, "seqlen_offsets"),
        ((2, 9), {"cos": torch.ones(12, 4, requires_grad=True), "seqlen_offsets": int32(0, 1)}, ValueError, "gradient"),
        ((9,), {}, ValueError, "x must have shape"),
        ((9,), {"cu_seqlens": int32(0, 9)}, TypeError, "max_seqlen"),
        ((9,), {"cu_seqlens": int32(0, 9), "max_seqlen": 8}, ValueError, "max_seqlen"),
        ((9,), {"cu_seqlens": int32(0, 5, 3), "max_seqlen": 9}, ValueError, "cu_seqlens"),
        ((9,), {"cu_seqlens": int32(0, 9), "max_seqlen": 9, "seqlen_offsets": 4}, ValueError, "cos must have 13 rows"),
    ],
)
def test_bad_rotary_arguments(shape, options, error, message):
    with pytest.raises(error, match=message):
        apply_rotary_emb(torch.randn(*shape, 2, 8), **{"cos": torch.ones(12, 4), "sin": torch.ones(12, 4), **options})


@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "dtype", "options"),
    [
        (5, 9, 16, torch.float32, {}),
        (5, 9, 16, torch.bfloat16, {"causal": True, "softmax_scale": 0.4}),
        (9, 5, 12, torch.float32, {"causal": True}),
        (6, 6, 3, torch.float16, {"softmax_scale": 0.9}),
        (7, 9, 16, torch.float32, {"window_size": (2, 1), "softcap": 1.5}),
        (9, 4, 12, torch.bfloat16, {"window_size": (1, -1)}),
        (9, 4, 8, torch.float32, {"window_size": (-1, 2)}),
        (5, 9, 8, torch.float16, {"window_size": (0, 5), "causal": True}),
    ],
)
@pytest.mark.in_turn("backend")
def test_attention(queries, keys, head_dim, dtype, options, backend):
    qkv = [torch.randn(2, *sizes, head_dim, dtype=dtype) for sizes in ((queries, 4), (keys, 2), (keys, 2))]
    for check in (assert_accurate, assert_attention_gradients):
        check(*(partial(f, **options) for f in (flash_attn_func, plain.attention)), qkv)


@pytest.mark.parametrize(
    ("head_dim", "options"),
    [(16, {"softmax_scale": 0.4}), (12, {"causal": True}), (8, {"window_size": (1, 2), "softcap": 3.0})],
)
@pytest.mark.in_turn("backend")
def test_varlen_attention(head_dim, options, backend):
    formula = partial(plain.varlen_attention, **SPANS, **options)
    for backward in (False, True):
        assert_accurate(partial(varlen, **options), formula, packed(head_dim), backward=backward)


def test_other_ways_to_say_the_same():
    qkv = packed()
    expected = varlen(*qkv, causal=True)
    assert_same(varlen(*qkv, window_size=(-1, 0), deterministic=True), expected)
    assert_same(varlen(*qkv, causal=True, window_size=[-1, 3]), expected)
    assert_same(varlen(*qkv, causal=True, max_seqlen_q=torch.tensor(5), max_seqlen_k=np.int32(8)), expected)
    for window_size in (torch.tensor([2, 1]), tuple(torch.tensor([2, 1])), (np.int64(2), 1)):
        assert_same(varlen(*qkv, window_size=window_size), varlen(*qkv, window_size=(2, 1)))


@pytest.mark.parametrize("window_size", [None, 4, (4,), (1, 2, 3), (1.5, 0), ("4", 0), (True, 0), torch.ones(2), "12"])
def test_a_malformed_window_names_itself(window_size):
    with pytest.raises(TypeError, match=r"^window_size must be a pair"):
        varlen(*packed(), window_size=window_size)


def test_the_log_sum_exp_comes_as_flash_attns(backend):
    q, k, v = packed(12)
    out, lse, probabilities = flash_attn_func(q[None], k[None, :7], v[None, :7], causal=True, return_attn_probs=True)
    expected = plain.attention(q[None], k[None, :7], v[None, :7], causal=True, return_attn_probs=True)
    torch.testing.assert_close((out, lse), expected)
    assert lse[0, :, :3].isposinf().all() and probabilities.numel() == 0
    _, lse, _ = varlen(q, k, v, return_attn_probs=True)
    torch.testing.assert_close(lse[:, :5], plain.attention(q[:5], k[:3], v[:3], return_attn_probs=True)[1])


def test_the_packed_forms_equal_the_separate_ones():
    qkv, spans, options = torch.randn(2, 6, 3, 2, 8), int32(0, 5, 12), (0.0, 0.3, False, (2, 1), 4.0)
    dense, flat = flash_attn_func(*qkv.unbind(2), *options), qkv.flatten(0, 1)
    assert_same(compat.flash_attn_qkvpacked_func(qkv, *options), dense)
    assert_same(compat.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options), dense)
    spanned = flash_attn_varlen_func(*flat.unbind(1), spans, spans, 7, 7, *options)
    assert_same(compat.flash_attn_varlen_qkvpacked_func(flat, spans, 7, *options), spanned)
    assert_same(compat.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], spans, spans, 7, 7, *options), spanned)
    with pytest.raises(ValueError, match=r"^kv must have shape \[2, 6, 2, 2, 8\]"):
        compat.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)


@pytest.mark.parametrize("leaf", [False, True])
@pytest.mark.parametrize("form", ["qkv", "grouped", "kv"])
@pytest.mark.in_turn("backend")
def test_rotating_packed_tensors_in_place(form, leaf, backend):
    tables, of_k, options = plain.tables(9, 3), plain.tables(9, 3), {"interleaved": True, "seqlen_offsets": int32(2, 0)}
    shape, rotate, turns = {
        "qkv": ((3, 2), partial(compat.apply_rotary_emb_qkv_, cos_k=of_k[0], sin_k=of_k[1]), [tables, of_k, None]),
        "grouped": ((4,), partial(compat.apply_rotary_emb_qkv_, num_heads_q=2), [tables] * 3 + [None]),
        "kv": ((2, 2), compat.apply_rotary_emb_kv_, [tables, None]),
    }[form]
    x, grad = torch.randn(2, 2, 5, *shape, 8)
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    written = ours if leaf else ours.clone()
    found = rotate(written, *tables, **options)
    parts = [part.reshape(2, 5, -1, 8) for part in theirs.unbind(2)]
    parts = [plain.rotary(part, *turn, **options) if turn else part for part, turn in zip(parts, turns, strict=True)]
    expected = torch.stack(parts, 2).view(x.shape)
    torch.testing.assert_close((found, written), (expected, expected))
    torch.testing.assert_close(torch.autograd.grad(found, ours, grad), torch.autograd.grad(expected, theirs, grad))


def test_unpadding_and_padding_again():
    x, mask = torch.randn(3, 4, 2, requires_grad=True), torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]])
    tokens, indices, cu_seqlens, longest, used = compat.unpad_input(x, mask)
    assert_same(
        [tokens, indices, cu_seqlens, used],
        [x[mask == 1], torch.tensor([1, 2, 3, 8, 10]), int32(0, 3, 3, 5), int32(3, 0, 2)],
    )
    padded = compat.pad_input(tokens, indices, 3, 4)
    assert_same(
        [padded, *torch.autograd.grad(padded.sum(), x)], [x * mask[..., None], mask[..., None].expand(x.shape).float()]
    )
    *_, cu_seqlens, with_unused, used = compat.unpad_input(x, mask, mask == 0)
    assert (longest, with_unused, cu_seqlens.tolist(), used.tolist()) == (3, 4, [0, 4, 8, 12], [3, 0, 2])


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("rows", "left"), [(None, None), (int32(2, 0), int32(0, 3))], ids=["plain", "indexed"])
@pytest.mark.in_turn("backend")
def test_a_kv_cache_is_written_and_read(rows, left, causal, backend):
    held, (cos, sin), (q, k, v) = (
        int32(0, 6),
        plain.tables(12, 4),
        (torch.randn(2, 3, heads, 12) for heads in (4, 2, 2)),
    )
    caches, wanted = torch.full((2, 3, 10, 2, 12), torch.nan), []
    for row, place, start in zip(
        (0, 1), (0, 1) if rows is None else rows, (0, 0) if left is None else left, strict=True
    ):
        past = caches[:, place, start : held[row]].normal_()
        rotate = partial(plain.rotary, cos=cos, sin=sin, interleaved=True, seqlen_offsets=held[row])
        keys, values = torch.cat([past, torch.stack([rotate(k[row, None])[0], v[row]])], 1)
        queries = rotate(q[row, None])[0] if causal else rotate(q[row, :, None])[:, 0]
        wanted.append(
            (place, start, keys, values, plain.attention(queries, keys, values, causal=causal, return_attn_probs=True))
        )
    out, lse = compat.flash_attn_with_kvcache(
        q, *caches, k, v, cos, sin, held, rows, left, causal=causal, return_softmax_lse=True
    )
    for row, (place, start, keys, values, expected) in enumerate(wanted):
        torch.testing.assert_close((out[row], lse[row]), expected)
        torch.testing.assert_close(caches[:, place, start : held[row] + 3], torch.stack([keys, values]))
    assert caches.isnan().flatten(3).all(3).sum() == 2 * (30 - sum(len(each[2]) for each in wanted))


def test_a_kv_cache_may_be_only_read(backend):
    q, k, v = (x[None] for x in packed())
    torch.testing.assert_close(compat.flash_attn_with_kvcache(q, k, v), plain.attention(q, k, v))
    found = compat.flash_attn_with_kvcache(q, k, v, cache_seqlens=7, window_size=(2, 0))
    torch.testing.assert_close(found, plain.attention(q, k[:, :7], v[:, :7], window_size=(2, 0)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_seqlens": 7}, "cache_seqlens must be at most 6"),
        ({"cache_seqlens": int32(7)}, "cache_seqlens must hold values from 0 to 6"),
        ({"cache_seqlens": None}, "cache_seqlens must say where"),
        ({"cache_batch_idx": int32(1)}, "cache_batch_idx must hold"),
        ({"rotary_cos": torch.ones(9, 4)}, "rotary_cos and rotary_sin must be given together"),
        ({"rotary_cos": torch.ones(4, 4), "rotary_sin": torch.ones(4, 4)}, "rotary_cos"),
        ({"block_table": int32(0)}, "block_table is not supported"),
        ({"alibi_slopes": torch.ones(2)}, "alibi_slopes is not supported"),
    ],
)
def test_a_bad_call_leaves_the_kv_cache_alone(options, message):
    caches = torch.zeros(2, 1, 8, 2, 8)
    with pytest.raises(ValueError, match=message):
        compat.flash_attn_with_kvcache(
            torch.ones(1, 2, 2, 8), *caches, *torch.ones(2, 1, 2, 2, 8), **{"cache_seqlens": 3} | options
        )
    assert not caches.any()


def test_dk_is_within_the_bound_of_flash_attns_own_tests(launches):
    """At most twice the error of plain PyTorch in the same dtype, with no slack."""
    q, k, v, grad = (
        torch.randn(tokens, heads, 32).bfloat16() for tokens, heads in ((226, 9), (406, 1), (406, 1), (226, 9))
    )
    spans = {"cu_seqlens_q": int32(0, 113, 226), "cu_seqlens_k": int32(0, 203, 406), "causal": True}

    def gradients(function, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(function(*leaves, **spans), leaves, grad.to(dtype))

    ours = gradients(partial(flash_attn_varlen_func, max_seqlen_q=113, max_seqlen_k=203), torch.bfloat16)
    rounded, exact = (gradients(plain.varlen_attention, dtype) for dtype in (torch.bfloat16, torch.float64))
    for found, pytorch, right in zip(ours, rounded, exact, strict=True):
        assert (found - right).abs().max() <= 2 * (pytorch - right).abs().max()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout_p", 0.1),
        ("alibi_slopes", torch.ones(4)),
        ("block_table", int32(0)),
    ],
)
def test_an_unsupported_argument_names_itself(name, value):
    with pytest.raises(ValueError, match=f"^{name} is not supported"):
        varlen(*packed(), **{name: value})
    if name != "block_table":
        with pytest.raises(ValueError, match=f"^{name} is not supported"):
            flash_attn_func(*(x[None] for x in packed()), **{name: value})


def test_padding_does_not_hide_unequal_head_sizes():
    q, k, v = packed(12)
    with pytest.raises(ValueError, match=r"^v must have shape \[12, 2, 12\]"):
        varlen(q, k, v[..., :10])


def test_deterministic_gradients_keep_clear_of_a_gpus_sdpa():
    q = torch.randn(1, 4, 2, 8, device="meta", requires_grad=True)
    with noting_routes() as routes:
        for deterministic in (False, True):
            assert flash_attn_func(q, q, q, deterministic=deterministic).shape == q.shape
    assert routes == ["sdpa", "torch"]


@pytest.mark.parametrize("lengths", [(None, None), (None, int32(7, 7)), (int32(5, 2), int32(3, 7))], ids=str)
def test_wans_wrapper(lengths, backend):
    q, k, v = (torch.randn(2, tokens, 2, 8) for tokens in (5, 7, 7))
    queries, keys = (given if given is not None else (most, most) for given, most in zip(lengths, (5, 7), strict=True))

    def formula(q, k, v):
        rows = [
            plain.attention(q[b, : queries[b]] * 0.5, k[b, : keys[b]], v[b, : keys[b]], causal=True) for b in (0, 1)
        ]
        return torch.stack([torch.cat([row, row.new_zeros(5 - len(row), 2, 8)]) for row in rows])

    op = partial(compat.flash_attention, q_lens=lengths[0], k_lens=lengths[1], q_scale=0.5, causal=True)
    for backward in (False, True):
        assert_accurate(op, formula, [x.half() for x in (q, k, v)], backward=backward)
    assert_same(op(q, k, v), op(q.bfloat16(), k.bfloat16(), v.bfloat16()).float())


@pytest.mark.parametrize(("heads", "options"), [(3, {}), (2, {"softcap": -1.0}), (2, {"softmax_scale": "1"})])
def test_a_refused_call_leaves_the_cache_as_it_was(heads, options):
    (k_cache, v_cache), new = torch.zeros(2, 1, 4, 2, 8), torch.ones(1, 1, 2, 8)
    with pytest.raises((ValueError, TypeError), match=next(iter(options), "head count")):
        compat.flash_attn_with_kvcache(
            torch.ones(1, 1, heads, 8), k_cache, v_cache, new, new, cache_seqlens=0, **options
        )
    assert not k_cache.any() and not v_cache.any()
