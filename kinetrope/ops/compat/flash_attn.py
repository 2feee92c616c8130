"""flash-attn 2's rotary embedding and attention."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import (
    FLOATS,
    INDICES,
    check_int,
    check_range,
    check_shape,
    check_spans,
    check_tensor,
    is_readable,
)

__all__ = ["apply_rotary_emb", "flash_attn_func", "flash_attn_varlen_func"]


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | Tensor | None = None,
) -> Tensor:
    """Rotate token s of each sequence by row `s + offset` of the tables, as `ops.rope` does.

    Args:
        x: `[B,S,H,D]`, or `[T,H,D]` with `cu_seqlens` and `max_seqlen`.
        cos, sin: `[rows,P]`, with 2P ≤ D. Later channels pass through.
        inplace: copy the result into x too. Take gradients through the tensor returned, as in flash-attn.
        seqlen_offsets: an int, or one for each sequence. An int that runs past the tables is an error. As in
            flash-attn, tokens that a tensor sends past them are left unrotated.
    """
    check_tensor("x", x, FLOATS, "B,S,H,D" if cu_seqlens is None else "T,H,D")
    check_tensor("cos", cos, FLOATS, "rows,P", beside=("x", x))
    check_tensor("sin", sin, FLOATS, beside=("x", x))
    check_shape("sin", sin, cos.shape, why="as cos")

    if cu_seqlens is not None:
        longest = _longest("max_seqlen", max_seqlen, unread=0)
        _check_boundaries(cu_seqlens, x, longest if _is_on_host(max_seqlen) else len(x))
        offsets = _checked_offsets(seqlen_offsets, x, len(cu_seqlens) - 1, longest, len(cos))
        cos, sin = _look_up(cos, sin, _packed_rows(len(x), cu_seqlens, offsets))
    else:
        batch, tokens = x.shape[:2]
        offsets = _checked_offsets(seqlen_offsets, x, batch, tokens, len(cos))
        if isinstance(offsets, Tensor):
            cos, sin = _look_up(cos, sin, offsets[:, None] + torch.arange(tokens, device=x.device))
        else:
            cos, sin = cos[offsets : offsets + tokens], sin[offsets : offsets + tokens]
    rotated, _ = ops.rope(x, None, cos, sin, interleaved=bool(interleaved))
    return _overwrite(x, rotated) if inplace else rotated


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`ops.attention` on q `[B,Sq,H,D]` and k and v `[B,Sk,Hk,D]`. The causal mask aligns at the bottom right.

    Raises:
        ValueError: for dropout, a sliding window, `softcap`, ALiBi or `return_attn_probs`.
    """
    _refuse(dropout_p, softcap, alibi_slopes, return_attn_probs, None)
    padded_q, padded_k, padded_v, scale = _padded(q, k, v, softmax_scale, "B,S,H,D")
    _check_deterministic(deterministic, q, k, v)
    out = ops.attention(padded_q, padded_k, padded_v, scale=scale, causal_block=_causal_block(causal, window_size))
    return _trimmed(out, q)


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
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """`flash_attn_func` within each span of packed tokens `[T,H,D]`. It also refuses a `block_table`."""
    _refuse(dropout_p, softcap, alibi_slopes, return_attn_probs, block_table)
    padded_q, padded_k, padded_v, scale = _padded(q, k, v, softmax_scale, "T,H,D")
    _check_deterministic(deterministic, q, k, v)
    check_tensor("cu_seqlens_q", cu_seqlens_q, INDICES, "N+1", beside=("q", q))
    check_tensor("cu_seqlens_k", cu_seqlens_k, INDICES, "N+1", beside=("q", q))
    out = ops.varlen_attention(
        padded_q,
        padded_k,
        padded_v,
        cu_seqlens_q,
        _longest("max_seqlen_q", max_seqlen_q, unread=len(q)),
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_k=_longest("max_seqlen_k", max_seqlen_k, unread=len(k)),
        scale=scale,
        causal_block=_causal_block(causal, window_size),
    )
    return _trimmed(out, q)


def _overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    try:
        return x.copy_(rotated)
    except RuntimeError:
        # Autograd lets nothing write to a leaf, or to one part of a split QKV. flash-attn's kernel does so unseen.
        x.data.copy_(rotated.detach())
        return rotated


def _is_on_host(value: object) -> bool:
    return not isinstance(value, Tensor) or is_readable(value)


def _longest(name: str, value: Any, unread: int) -> int:
    """Callers often pass `lengths.max()`. Reading that would wait for the GPU, so `unread` stands in for it."""
    if not _is_on_host(value):
        return unread
    if not isinstance(value, int) and isinstance(value, (Tensor, Integral)):
        value = value.__index__()
    check_int(name, value, least=0)
    return value


def _check_boundaries(cu_seqlens: Tensor, x: Tensor, longest: int) -> None:
    check_tensor("cu_seqlens", cu_seqlens, INDICES, "N+1", beside=("x", x))
    if len(cu_seqlens) == 0:
        raise ValueError("cu_seqlens must hold at least the leading 0, got an empty tensor")
    if is_readable(cu_seqlens):
        check_spans("cu_seqlens", cu_seqlens, "x", len(x), "max_seqlen", longest)


def _checked_offsets(offsets: int | Tensor, x: Tensor, sequences: int, longest: int, rows: int) -> int | Tensor:
    if isinstance(offsets, Tensor):
        check_tensor("seqlen_offsets", offsets, INDICES, beside=("x", x))
        check_shape("seqlen_offsets", offsets, (sequences,), why="one for each sequence")
        if is_readable(offsets):
            check_range("seqlen_offsets", offsets, 0, 2**63)
        first = 0
    else:
        check_int("seqlen_offsets", offsets, least=0)
        first = offsets
    if first + longest > rows:
        raise ValueError(f"cos must have {first + longest} rows, for {longest} tokens from row {first}, got {rows}")
    return offsets


def _packed_rows(tokens: int, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    """Each token's row of the tables; -1 past the last span."""
    token, boundaries = torch.arange(tokens, device=cu_seqlens.device), cu_seqlens.long().contiguous()
    # The padding gives tokens past the last span an entry to read.
    shifts = F.pad(offsets - boundaries[:-1], (0, 1))
    span = torch.searchsorted(boundaries, token, right=True) - 1
    return torch.where(token < boundaries[-1], token + shifts[span], -1)


def _look_up(cos: Tensor, sin: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """These rows of the tables, and no rotation for a row outside them."""
    if len(cos) == 0:
        cos, sin = F.pad(cos, (0, 0, 0, 1), value=1), F.pad(sin, (0, 0, 0, 1))
    nearest = rows.clamp(0, len(cos) - 1)
    inside = (nearest == rows)[..., None]
    return cos[nearest].where(inside, 1), sin[nearest].where(inside, 0)


def _refuse(
    dropout_p: float, softcap: float, alibi_slopes: object, return_attn_probs: bool, block_table: object
) -> None:
    for name, value, off in (
        ("dropout_p", dropout_p, 0.0),
        ("softcap", softcap, 0.0),
        ("return_attn_probs", return_attn_probs, False),
    ):
        if value:
            raise ValueError(f"{name} is not supported: it must be {off}, got {value}")
    for name, tensor in (("alibi_slopes", alibi_slopes), ("block_table", block_table)):
        if tensor is not None:
            raise ValueError(f"{name} is not supported: it must be None, got a {type(tensor).__name__}")


def _check_deterministic(deterministic: bool, q: Tensor, k: Tensor, v: Tensor) -> None:
    """The forward always is. The backward is SDPA's, which on a GPU follows torch's own switch."""
    if not deterministic or q.is_cpu or torch.are_deterministic_algorithms_enabled():
        return
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        raise ValueError(f"deterministic gradients on {q.device} need torch.use_deterministic_algorithms(True)")


def _causal_block(causal: bool, window_size: Sequence[int]) -> int | None:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), got {window_size!r}")
    left, right = window_size[0], 0 if causal else window_size[1]
    if left >= 0 or right > 0:
        raise ValueError(f"window_size is not supported: it must be (-1, -1) or (-1, 0), got {window_size}")
    return 1 if right == 0 else None


def _padded(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, layout: str
) -> tuple[Tensor, Tensor, Tensor, float | None]:
    """flash-attn takes any head size, and the ops a multiple of 8. Channels of zeros change no score."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOATS, layout)
        check_shape(name, x, (*x.shape[:-1], q.shape[-1]), why="q's head size")
    missing = -q.shape[-1] % 8
    if not missing:
        return q, k, v, scale
    padding = (0, missing)
    return F.pad(q, padding), F.pad(k, padding), F.pad(v, padding), q.shape[-1] ** -0.5 if scale is None else scale


def _trimmed(out: Tensor, q: Tensor) -> Tensor:
    return out if out.shape[-1] == q.shape[-1] else out[..., : q.shape[-1]].contiguous()
