"""flash-attn's attention, on separate or packed q, k and v."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import FLOATS, INDICES, check_shape, check_tensor
from kinetrope._tensors import needs_gradients
from kinetrope.ops.compat._arguments import check_packed, longest_span, refuse, sight


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`ops.attention` on q `[B,Sq,H,D]` and k and v `[B,Sk,Hk,D]`. Masks align at the bottom right.

    Args:
        window_size: how many keys a query sees before its own and after it, where −1 is all.
        return_attn_probs: return `(out, lse, an empty tensor)`, as flash-attn does without dropout. lse is `[B,H,Sq]`.

    Raises:
        ValueError: for dropout or ALiBi.
    """
    refuse(dropout_p, alibi_slopes=alibi_slopes)
    attend = partial(ops.attention, **sight(causal, window_size))
    found = run(attend, (q, k, v), "B,S,H,D", softmax_scale, softcap, return_attn_probs, deterministic)
    return (*found, q.new_empty(0)) if return_attn_probs else found


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` within each span of packed tokens `[T,H,D]`. lse is `[H,T]`. It refuses a `block_table`."""
    refuse(dropout_p, alibi_slopes=alibi_slopes, block_table=block_table)
    for name, x, boundaries in (("q", q, cu_seqlens_q), ("k", k, cu_seqlens_k)):
        check_tensor(name, x, FLOATS, "T,H,D")
        check_tensor(f"cu_seqlens_{name}", boundaries, INDICES, "N+1", beside=("q", q))
    attend = partial(
        ops.varlen_attention,
        cu_seqlens=cu_seqlens_q,
        max_seqlen=longest_span("max_seqlen_q", max_seqlen_q, unread=len(q)),
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_k=longest_span("max_seqlen_k", max_seqlen_k, unread=len(k)),
        **sight(causal, window_size),
    )
    found = run(attend, (q, k, v), "T,H,D", softmax_scale, softcap, return_attn_probs, deterministic)
    return (*found, q.new_empty(0)) if return_attn_probs else found


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with q, k and v in one tensor, `[B,S,3,H,D]`."""
    check_packed("qkv", qkv, "B,S,3,H,D")
    q, k, v = qkv.unbind(-3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v in one tensor, `[B,S,2,H,D]`."""
    check_packed("kv", kv, "B,S,2,H,D")
    k, v = kv.unbind(-3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with q, k and v in one tensor, `[T,3,H,D]`."""
    check_packed("qkv", qkv, "T,3,H,D")
    q, k, v = qkv.unbind(-3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v in one tensor, `[T,2,H,D]`."""
    check_packed("kv", kv, "T,2,H,D")
    k, v = kv.unbind(-3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def run(
    attend: Callable[..., Any],
    qkv: tuple[Tensor, Tensor, Tensor],
    layout: str,
    scale: float | None,
    softcap: float = 0.0,
    return_lse: bool = False,
    deterministic: bool = False,
) -> Any:
    """An op's result, and its log-sum-exp if asked, in flash-attn's forms: heads first, and +inf for no keys."""
    q = qkv[0]
    for name, x in zip("qkv", qkv, strict=True):
        check_tensor(name, x, FLOATS, layout)
        check_shape(name, x, (*x.shape[:-1], q.shape[-1]), why="q's head size")
    head_dim = q.shape[-1]
    # flash-attn takes any head size, and the ops a multiple of 8. Channels of zeros change no score.
    padded = [F.pad(x, (0, -head_dim % 8)) for x in qkv] if head_dim % 8 else qkv
    scale = head_dim**-0.5 if scale is None and head_dim % 8 else scale
    # Only SDPA's backward on a GPU may vary, and SDPA has no log-sum-exp to give.
    avoid_sdpa = deterministic and not q.is_cpu and needs_gradients(*qkv)
    with_lse = bool(return_lse or avoid_sdpa)
    found = attend(*padded, scale=scale, softcap=softcap or None, return_lse=with_lse)
    out, lse = found if with_lse else (found, found)
    out = out[..., :head_dim].contiguous() if head_dim % 8 else out
    return (out, lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()) if return_lse else out
