"""Wan's attention and 3D rotary embedding, and the causal form that Self-Forcing and its descendants use."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import FLOATS, INDICES, check_choice, check_int, check_tensor
from kinetrope._tensors import is_readable, widened
from kinetrope.ops.compat._arguments import attend_within, lengths_of, refuse, sight
from kinetrope.ops.compat._attention import run


def flash_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_lens: Tensor | None = None,
    k_lens: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    q_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sequence[int] | Tensor = (-1, -1),
    deterministic: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    version: int | None = None,
) -> Tensor:
    """`flash_attn_func` on each row's first `q_lens` queries and `k_lens` keys. Later queries give zeros.

    As in Wan, it computes in v's dtype if that has 16 bits, and otherwise in `dtype`. The result has q's dtype.
    `version` has no effect.
    """
    refuse(dropout_p)
    check_choice("dtype", dtype, FLOATS)
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, FLOATS, "B,S,H,D")
    attend = partial(ops.attention, **sight(causal, window_size))
    if not (_is_whole(q_lens, q) and _is_whole(k_lens, k)):
        q_ends = lengths_of("q_lens", q.shape[1] if q_lens is None else q_lens, q, most=q.shape[1])
        k_ends = lengths_of("k_lens", k.shape[1] if k_lens is None else k_lens, k, most=k.shape[1])
        attend = partial(attend_within, q_ends=q_ends, k_starts=0 * k_ends, k_ends=k_ends, **attend.keywords)
    dtype = v.dtype if v.dtype.itemsize == 2 else dtype
    qkv = q.to(dtype) if q_scale is None else (q.to(dtype) * q_scale).to(dtype), k.to(dtype), v.to(dtype)
    return run(attend, qkv, "B,S,H,D", softmax_scale, deterministic=deterministic).to(q.dtype)


def _is_whole(lengths: Tensor | None, x: Tensor) -> bool:
    """Wan passes lengths on the CPU even when nothing is padded."""
    return lengths is None or (is_readable(lengths) and lengths.tolist() == [x.shape[1]] * x.shape[0])


def rope_apply(x: Tensor, grid_sizes: Tensor, freqs: Tensor) -> Tensor:
    """Rotate each token by its frame, row and column. The result is float32, as Wan's is.

    Wan multiplies in float64. This does so only for a float64 x, and otherwise in float32.

    Args:
        x: `[B,S,H,D]`, in the order frame, row, column. Tokens past a sample's grid pass through.
        grid_sizes: integers `[B,3]`, each sample's frames, height and width, on the CPU or on x's device.
        freqs: complex `[positions,D/2]`. Height and width each take `D/2 // 3` columns, after time's. A grid that
            runs past it is an error where the sizes can be read, and elsewhere makes those tokens NaN.
    """
    check_tensor("x", x, FLOATS, "B,S,H,D")
    return causal_rope_apply(widened(x), grid_sizes, freqs).float()


def causal_rope_apply(x: Tensor, grid_sizes: Tensor, freqs: Tensor, start_frame: int | Tensor = 0) -> Tensor:
    """`rope_apply` with frames counted from `start_frame`, an int or a 0-d tensor. The result has x's dtype."""
    check_tensor("x", x, FLOATS, "B,S,H,D")
    check_tensor("grid_sizes", grid_sizes, INDICES, (len(x), 3), why="frames, height and width for each sample")
    check_tensor("freqs", freqs, (torch.complex128, torch.complex64), "positions,D/2", beside=("x", x))
    if len(freqs) == 0 or 2 * freqs.shape[1] != x.shape[-1]:
        raise ValueError(
            f"freqs must have some rows, and a column for each pair of x's {x.shape[-1]} channels, "
            f"got {list(freqs.shape)}"
        )
    if isinstance(start_frame, Tensor):
        check_tensor("start_frame", start_frame, INDICES, (), why="one for all samples")
        start_frame = int(start_frame) if is_readable(start_frame) else start_frame.to(x.device)
    if not isinstance(start_frame, Tensor):
        check_int("start_frame", start_frame, least=0)

    dtype = torch.promote_types(x.dtype, torch.float32)
    table = torch.view_as_real(freqs.resolve_conj()).movedim(-1, 0).to(dtype)
    token = torch.arange(x.shape[1], device=x.device)[None]
    if is_readable(grid_sizes) and len(x):
        # Sizes go in as numbers, since a CUDA graph cannot hold a copy from the host. Equal samples share their rows.
        grids = [tuple(grid) for grid in grid_sizes.tolist()]
        _check_grids(grids, x.shape[1], len(freqs), 0 if isinstance(start_frame, Tensor) else start_frame)
        rows = {grid: _rows(table, token, grid, start_frame) for grid in set(grids)}
        turns = rows[grids[0]] if len(rows) == 1 else torch.cat([rows[grid] for grid in grids], 1)
    else:
        turns = _rows(table, token, grid_sizes.to(x.device, torch.int64).split(1, -1), start_frame)
    return ops.rope(x, None, turns[0], turns[1], interleaved=True)[0]


def _rows(table: Tensor, token: Tensor, grid: tuple[int | Tensor, ...], start_frame: int | Tensor) -> Tensor:
    """Each token's cos and sin, `[2,B,S,P]`, for a grid of ints or of `[B,1]` tensors."""
    frames, height, width = grid
    padding = (token >= frames * height * width)[..., None]
    height, width = height + (height == 0), width + (width == 0)  # an empty grid is all padding, but is divided by
    positions = (token // (height * width) + start_frame, token // width % height, token % width)

    _, length, pairs = table.shape
    sections = table.split([pairs - 2 * (pairs // 3), pairs // 3, pairs // 3], -1)
    parts = []
    for section, position in zip(sections, positions, strict=True):
        nearest = position.clamp(0, length - 1)
        parts.append(section[:, nearest].where((nearest == position)[..., None], torch.nan))
    cos, sin = torch.cat(parts, -1)
    return torch.stack([cos.masked_fill(padding, 1), sin.masked_fill(padding, 0)])


def _check_grids(grids: list[tuple[int, ...]], tokens: int, length: int, start_frame: int) -> None:
    for frames, height, width in grids:
        if min(frames, height, width) < 0 or frames * height * width > tokens:
            raise ValueError(f"grid_sizes must cover from 0 to x's {tokens} tokens, got {[frames, height, width]}")
        if (needed := max(start_frame + frames, height, width)) > length:
            raise ValueError(
                f"freqs must have {needed} rows, for the grid {[frames, height, width]} from frame {start_frame}, "
                f"got {length}"
            )
