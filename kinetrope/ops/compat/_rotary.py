"""flash-attn's rotary embedding."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import FLOATS, INDICES, check_boundaries, check_int, check_range, check_spans, check_tensor
from kinetrope._tensors import is_readable
from kinetrope.ops.compat._arguments import check_packed, longest_span

_ALL = slice(None)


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
    check_tensor("sin", sin, FLOATS, cos.shape, why="as cos", beside=("x", x))

    if cu_seqlens is not None:
        longest = longest_span("max_seqlen", max_seqlen, unread=0)
        check_boundaries("cu_seqlens", cu_seqlens, beside=("x", x))
        if is_readable(cu_seqlens):
            most = longest_span("max_seqlen", max_seqlen, unread=len(x))
            check_spans("cu_seqlens", cu_seqlens, "x", len(x), "max_seqlen", most)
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
    return _overwrite(x, [(..., rotated)]) if inplace else rotated


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`apply_rotary_emb` in place, on the q and k of `[B,S,3,H,D]`, or of `[B,S,H+2Hk,D]` with `num_heads_q`.

    k takes `cos_k` and `sin_k` where they are given.
    """
    check_tensor("qkv", qkv, FLOATS, "B,S,3,H,D", "B,S,H+2Hk,D")
    places: tuple[int | slice, ...] = (0, 1)
    if qkv.dim() == 5:
        check_packed("qkv", qkv, "B,S,3,H,D")
    else:
        heads: Any = num_heads_q
        check_int("num_heads_q", heads, least=0, most=qkv.shape[2])
        if (qkv.shape[2] - heads) % 2:
            raise ValueError(
                f"num_heads_q must leave k and v an equal share of qkv's {qkv.shape[2]} heads, got {heads}"
            )
        places = slice(heads), slice(heads, (qkv.shape[2] + heads) // 2)
    tables = (cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)
    rotated = [
        apply_rotary_emb(qkv[:, :, place], *table, interleaved, seqlen_offsets=seqlen_offsets)
        for place, table in zip(places, tables, strict=True)
    ]
    return _overwrite(qkv, [((_ALL, _ALL, place), part) for place, part in zip(places, rotated, strict=True)])


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """`apply_rotary_emb` in place, on the k of `[B,S,2,H,D]`."""
    check_packed("kv", kv, "B,S,2,H,D")
    rotated = apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwrite(kv, [((_ALL, _ALL, 0), rotated)])


def _overwrite(x: Tensor, parts: Sequence[tuple[Any, Tensor]]) -> Tensor:
    """Each part is an index into x, and what belongs there."""

    def write(target: Tensor) -> Tensor:
        for index, part in parts:
            target[index] = part
        return target

    try:
        return write(x)
    except RuntimeError:
        # Autograd lets nothing write to a leaf, or to one part of a split QKV. flash-attn's kernel does so unseen.
        rotated = write(x.clone())
        x.data.copy_(rotated.detach())
        return rotated


def _checked_offsets(offsets: int | Tensor, x: Tensor, sequences: int, longest: int, rows: int) -> int | Tensor:
    if isinstance(offsets, Tensor):
        check_tensor("seqlen_offsets", offsets, INDICES, (sequences,), why="one for each sequence", beside=("x", x))
        if is_readable(offsets):
            check_range("seqlen_offsets", offsets, 0, 2**63)
    else:
        check_int("seqlen_offsets", offsets, least=0)
    first = 0 if isinstance(offsets, Tensor) else offsets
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
