"""Attention over a dense batch and over packed spans."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from kinetrope import kernels
from kinetrope._checks import INDICES, check_int, check_shape, check_spans, check_tensor, is_readable
from kinetrope.kernels.runtime.calls import AttentionCall
from kinetrope.ops._dispatch import Op, fresh_like, uses_tf32
from kinetrope.ops._grids import runs_of
from kinetrope.ops._routes import Routes, Vendor
from kinetrope.ops._sdpa import (
    causal_mask,
    check_attention,
    dense_twin,
    sdpa_or_zeros,
)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, causal_block: int | None = None
) -> Tensor:
    """`softmax(q · kᵀ · scale) · v`. A query with no keys gives zeros.

    Products are in the inputs' dtype (float32 follows torch's TF32 setting) and accumulate in float32. The
    probabilities are rounded to that dtype before they multiply v.

    Args:
        q: `[B,Sq,H,D]`, with D a multiple of 8 up to 256.
        k, v: `[B,Sk,Hk,D]`. Query head h reads head `h // (H/Hk)`.
        scale: `D**-0.5` by default.
        causal_block: n lets query i see key j when `j // n <= (i + Sk − Sq) // n`. 1 is ordinary causal attention.
    """
    return _DENSE(AttentionCall(q, k, v, scale, causal_block, uses_tf32(q)))[0]


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal_block: int | None = None,
) -> Tensor:
    """`attention` within each span of packed tokens. Tokens past the last span give zeros.

    Args:
        q: `[T,H,D]`.
        k, v: `[Tk,Hk,D]`.
        cu_seqlens: `[N+1]`, the spans' boundaries, rising from 0, on q's device.
        max_seqlen: at least the longest span of `cu_seqlens`.
        cu_seqlens_k: the keys' boundaries, if they differ.
        max_seqlen_k: at least the longest span of those. Optional; it saves memory in the twin and the backward.
    """
    if cu_seqlens_k is None:
        cu_seqlens_k, max_seqlen_k = cu_seqlens, max_seqlen if max_seqlen_k is None else max_seqlen_k
    elif max_seqlen_k is None:
        max_seqlen_k = 2**31 - 1
    spans = cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k
    return _VARLEN(AttentionCall(q, k, v, scale, causal_block, uses_tf32(q), *spans))[0]


def _dense_twin(call: AttentionCall) -> list[Tensor]:
    return [dense_twin(call.q, call.k, call.v, call.scale, call.causal_block)]


def _varlen_twin(call: Any) -> list[Tensor]:
    q, k, v, scale, causal_block = call.q, call.k, call.v, call.scale, call.causal_block
    cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k = (
        call.cu_seqlens,
        call.cu_seqlens_k,
        call.max_seqlen,
        call.max_seqlen_k,
    )
    if cu_seqlens.shape[0] == 1 or min(q.numel(), k.numel(), max_seqlen, max_seqlen_k) == 0:
        return [dense_twin(q[None], k[None, :0], v[None, :0], scale, None)[0]]
    if is_readable(cu_seqlens) and is_readable(cu_seqlens_k):
        return [_attend_span_by_span(q, k, v, _lengths(cu_seqlens), _lengths(cu_seqlens_k), scale, causal_block)]

    # The lengths cannot be read, so every span is padded to the longest.
    padded_q, queries = _pad_spans(q, cu_seqlens, max_seqlen)
    padded_k, keys = _pad_spans(k, cu_seqlens_k, max_seqlen_k)
    padded_v, _ = _pad_spans(v, cu_seqlens_k, max_seqlen_k)
    mask = torch.arange(padded_k.shape[1], device=q.device) < keys[:, None, None]
    if causal_block is not None:
        shift = (keys - queries)[:, None, None]
        mask = mask & causal_mask(padded_q.shape[1], padded_k.shape[1], shift, causal_block, q.device)
    padded = sdpa_or_zeros(padded_q, padded_k, padded_v, scale, mask)

    # Not len(), which fixes a size when torch.compile traces the backward.
    token, spans = torch.arange(q.shape[0], device=q.device), padded.shape[0]
    span = (torch.searchsorted(cu_seqlens.long().contiguous(), token, right=True) - 1).clamp(0, spans - 1)
    out = padded[span, (token - cu_seqlens[span]).clamp(0, padded.shape[1] - 1)]
    return [out.masked_fill((token >= cu_seqlens[-1])[:, None, None], 0)]


def _lengths(cu_seqlens: Tensor) -> list[int]:
    return [end - start for start, end in pairwise(cu_seqlens.tolist())]


def _attend_span_by_span(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lengths: list[int],
    k_lengths: list[int],
    scale: float | None,
    causal_block: int | None,
) -> Tensor:
    """Neighbouring spans of equal lengths go as one batch."""
    runs = runs_of(tuple(zip(q_lengths, k_lengths, strict=True)))

    def batches(x: Tensor, side: int) -> list[Tensor]:
        sizes = [run[0] * run[side] for run in runs]
        parts = x.split([*sizes, len(x) - sum(sizes)])
        return [part.unflatten(0, (run[0], run[side])) for part, run in zip(parts, runs, strict=False)]

    outputs = [
        dense_twin(*qkv, scale, causal_block).flatten(0, 1)
        for qkv in zip(batches(q, 1), batches(k, 2), batches(v, 2), strict=True)
    ]
    if sum(q_lengths) < len(q):
        outputs.append(q.new_zeros((len(q) - sum(q_lengths), *q.shape[1:])))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _pad_spans(x: Tensor, cu_seqlens: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """The spans as a batch, padded with zeros, and their lengths."""
    lengths = cu_seqlens[1:] - cu_seqlens[:-1]
    offset = torch.arange(min(longest, x.shape[0]), device=x.device)
    padded = x[(cu_seqlens[:-1, None] + offset).clamp(0, x.shape[0] - 1)]
    return padded.masked_fill((offset >= lengths[:, None])[..., None, None], 0), lengths


def _check_varlen(call: Any) -> None:
    check_attention(call, "T,H,D")
    q, cu_seqlens, cu_seqlens_k = call.q, call.cu_seqlens, call.cu_seqlens_k
    check_tensor("cu_seqlens", cu_seqlens, INDICES, "N+1", beside=("q", q))
    if len(cu_seqlens) == 0:
        raise ValueError("cu_seqlens must hold at least the leading 0, got an empty tensor")
    check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, beside=("q", q))
    check_shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens.shape, why="as cu_seqlens")
    check_int("max_seqlen", call.max_seqlen, least=0)
    check_int("max_seqlen_k", call.max_seqlen_k, least=0)


def _check_spans(call: Any) -> None:
    sides = (
        ("", "q", call.q, call.cu_seqlens, call.max_seqlen),
        ("_k", "k", call.k, call.cu_seqlens_k, call.max_seqlen_k),
    )
    for suffix, name, x, boundaries, longest in sides:
        if is_readable(boundaries):
            argument = f"cu_seqlens{'' if boundaries is call.cu_seqlens else suffix}"
            check_spans(argument, boundaries, name, len(x), f"max_seqlen{suffix}", longest)


def _sdpa_serves(call: AttentionCall) -> bool:
    """A GPU's fused SDPA kernels take no mask without losing their lead."""
    return call.causal_block is None or call.q.is_cpu


_DENSE = Op(
    "attention",
    AttentionCall,
    Routes(
        _dense_twin,
        lambda: kernels.attention.plan_attention,
        vendor=Vendor("torch's SDPA", _sdpa_serves, _dense_twin, differentiable=True),
    ),
    fake=lambda call: fresh_like(call.q),
    check=check_attention,
)
_VARLEN = Op(
    "varlen_attention",
    AttentionCall,
    Routes(_varlen_twin, lambda: kernels.attention.plan_attention),
    fake=lambda call: fresh_like(call.q),
    check=_check_varlen,
    check_values=_check_spans,
)
