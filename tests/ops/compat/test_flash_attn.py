"""flash-attn's functions keep their meanings."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch

from kinetrope.ops.compat import apply_rotary_emb, flash_attn_func, flash_attn_varlen_func
from tests.ops.compat import plain
from tests.ops.compat.plain import ROTARY_CASES, int32
from tests.ops.support import assert_accurate, assert_same

SPANS = {"cu_seqlens_q": int32(0, 5, 5, 7, 10), "cu_seqlens_k": int32(0, 3, 4, 12, 12)}
varlen = partial(flash_attn_varlen_func, **SPANS, max_seqlen_q=5, max_seqlen_k=8)


def packed(head_dim=16, **options):
    return [torch.randn(tokens, heads, head_dim, **options) for tokens, heads in ((10, 4), (12, 2), (12, 2))]


def test_arguments_come_in_flash_attns_order():
    shared = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    for function, names in {
        apply_rotary_emb: "x cos sin interleaved inplace seqlen_offsets cu_seqlens max_seqlen",
        flash_attn_func: f"q k v {shared}",
        flash_attn_varlen_func: f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {shared} block_table",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize(("interleaved", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
@pytest.mark.parametrize("case", ROTARY_CASES)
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
    ],
)
def test_attention(queries, keys, head_dim, dtype, options, backend):
    qkv = [torch.randn(2, *sizes, head_dim, dtype=dtype) for sizes in ((queries, 4), (keys, 2), (keys, 2))]
    for backward in (False, True):
        assert_accurate(*(partial(f, **options) for f in (flash_attn_func, plain.attention)), qkv, backward=backward)


@pytest.mark.parametrize(("head_dim", "options"), [(16, {"softmax_scale": 0.4}), (12, {"causal": True})])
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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout_p", 0.1),
        ("window_size", (4, 0)),
        ("window_size", (-1, 2)),
        ("softcap", 30.0),
        ("alibi_slopes", torch.ones(4)),
        ("return_attn_probs", True),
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


def test_deterministic_gradients_are_not_promised_off_the_cpu():
    q = torch.randn(1, 4, 2, 8, device="meta", requires_grad=True)
    with pytest.raises(ValueError, match=r"^deterministic"):
        flash_attn_func(q, q, q, deterministic=True)
    with torch.no_grad():
        assert flash_attn_func(q, q, q, deterministic=True).shape == q.shape
