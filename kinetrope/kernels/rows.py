"""Rows held in registers as a tuple of pieces.

Triton's blocks are powers of two, and widths such as 96 or 5120 are not. Cutting a row into pieces (64 + 32,
5 × 1024) wastes no lanes. Widths are compile-time constants, or masking them would cost the 128-bit accesses.
"""

from collections import namedtuple
from functools import cache
from itertools import chain
from math import gcd
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kinetrope.runtime import VECTOR, RowTile, Target, ceil_div, fit, power_of_2_above, power_of_2_below, strides_of

Pieces = tuple[tuple[int, int, int], ...]  # (first channel, channels, block size) of each piece
_tuple_type = cache(namedtuple)


def whole(width: int) -> Pieces:
    return ((0, width, power_of_2_above(width)),)


def chunks(start: int, end: int, block: int) -> Pieces:
    return tuple((first, min(block, end - first), block) for first in range(start, end, block))


def alignment(*strides: int, vector: int = VECTOR) -> int:
    """How many elements, up to one 128-bit access, every stride is a multiple of."""
    common = gcd(vector, *strides)
    return common if common >= 4 else 1


def stride_tuple(**strides: tuple[int, ...]) -> Any:
    """A kernel's `strides`, which has a field for each of its tensors."""
    return _tuple_type("Strides", tuple(strides))(**strides)


def stride_arguments(axes: int, *others: int, **tensors: Tensor | None) -> dict[str, Any]:
    """Those `strides`, and the ALIGN that they share with some others."""
    strides = stride_tuple(**{name: strides_of(x, axes) for name, x in tensors.items()})
    return {"strides": strides, "ALIGN": alignment(*others, *chain(*strides))}


def row_arguments(x: Tensor, tile: RowTile, target: Target) -> dict[str, Any]:
    """The grid and the cut of a row, for a kernel that takes whole rows of x `[B,S,C]` or `[T,C]`."""
    length, width = x.shape[-2], max(x.shape[-1], 1)
    warp_span = target.warp_size * VECTOR
    chunk = max(power_of_2_above(ceil_div(width, tile.vectors)), min(power_of_2_above(width), warp_span))
    if chunk > tile.warps * warp_span and width <= 0.75 * tile.vectors * chunk:
        chunk //= 2  # half the warps repeat what each does once, and at 5120 no lane idles
    pieces = chunks(0, width, chunk)
    rows = max(tile.warps * warp_span // chunk, power_of_2_below(tile.elements(target) // (chunk * len(pieces))))
    rows = fit(rows, length, target)
    samples = x.shape[0] if x.dim() == 3 else 1
    return {
        "programs": samples * ceil_div(length, rows) if x.numel() else 0,
        "warps": max(tile.warps, min(chunk // warp_span, 16)),
        "length": length,
        "WIDTH": width,
        "PIECES": pieces,
        "ROWS": rows,
    }


@triton.jit
def locate_rows(length: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """A program's sample and tokens in that grid, and which of those exist."""
    tiles = tl.cdiv(length, ROWS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    token = (tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return sample, token, token < length


@triton.jit
def aligned(stride: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    """`stride` as int64. Triton knows only "a multiple of 16 or not", which makes a stride of 72 load 16 bits."""
    return tl.cast(stride // ALIGN, tl.int64) * ALIGN


@triton.jit
def row_offsets(strides: tl.tuple, sample: tl.tensor, row: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return sample * aligned(strides[0], ALIGN) + row * aligned(strides[1], ALIGN)


@triton.jit
def head_offsets(
    strides: tl.tuple, sample: tl.tensor, token: tl.tensor, head: tl.tensor, ALIGN: tl.constexpr
) -> tl.tensor:
    return sample * aligned(strides[0], ALIGN) + token * aligned(strides[1], ALIGN) + head * aligned(strides[2], ALIGN)


@triton.jit
def load_pieces(rows: tl.tensor, valid: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    """`rows` points at each row's first channel and, like `valid`, has a last axis of 1. Padding reads as 0."""
    pieces: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        channel = tl.arange(0, PIECES[i][2])
        mask = valid
        if PIECES[i][1] < PIECES[i][2]:
            mask = valid & (channel < PIECES[i][1])
        pieces += (tl.load(rows + (PIECES[i][0] + channel), mask=mask, other=0.0),)
    return pieces


@triton.jit
def load_shared_row(row: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    return load_floats(row + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1), PIECES)


@triton.jit
def load_floats(rows: tl.tensor, valid: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    return cast_pieces(load_pieces(rows, valid, PIECES), tl.float32)


@triton.jit
def load_rows(x: tl.tensor, strides: tl.tuple, place: tl.tuple, PIECES: tl.constexpr, ALIGN: tl.constexpr) -> tl.tuple:
    """`place` is a sample, its rows and which of those exist, as from `locate_rows`."""
    return load_floats(x + row_offsets(strides, place[0], place[1], ALIGN), place[2], PIECES)


@triton.jit
def store_pieces(rows: tl.tensor, pieces: tl.tuple, valid: tl.tensor, PIECES: tl.constexpr) -> None:
    for i in tl.static_range(len(PIECES)):
        channel = tl.arange(0, PIECES[i][2])
        mask = valid
        if PIECES[i][1] < PIECES[i][2]:
            mask = valid & (channel < PIECES[i][1])
        tl.store(rows + (PIECES[i][0] + channel), pieces[i], mask=mask)


@triton.jit
def cast_pieces(pieces: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    return [piece.to(DTYPE) for piece in pieces]


@triton.jit
def add_pieces(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(a)):
        sums += (a[i] + b[i],)
    return sums


@triton.jit
def multiply_pieces(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    products: tl.tuple = ()
    for i in tl.static_range(len(a)):
        products += (a[i] * b[i],)
    return products


@triton.jit
def scale_pieces(pieces: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [piece * factor for piece in pieces]


@triton.jit
def sum_channels(pieces: tl.tuple, PIECES: tl.constexpr) -> tl.tensor:
    """Each row's sum, keeping the axis. Pieces of one size are added first: a reduction may cost a barrier."""
    alike = pieces[0]
    for i in tl.static_range(1, len(PIECES)):
        if PIECES[i][2] == PIECES[0][2]:
            alike += pieces[i]
    total = tl.sum(alike, axis=-1, keep_dims=True)
    for i in tl.static_range(1, len(PIECES)):
        if PIECES[i][2] != PIECES[0][2]:
            total += tl.sum(pieces[i], axis=-1, keep_dims=True)
    return total


@triton.jit
def add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`, for a product that is summed over many steps."""
    if a.dtype == tl.float32 and PRECISION == "ieee":
        # Without tensor cores a product is one chain of FMAs, whose error grows with its length. So each step starts
        # a chain of its own. The compiler would fold a plain `+` back into the long one.
        return tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, total)
    else:
        return tl.dot(a, b, total, input_precision=PRECISION)
