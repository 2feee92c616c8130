"""Rows held in registers as a tuple of pieces.

Triton's blocks are powers of two, and widths such as 96 or 5120 are not. Cutting a row into pieces (64 + 32,
5 × 1024) wastes no lanes. Widths are compile-time constants, or masking them would cost the 128-bit accesses.

A kernel's FORM is a named tuple of what it is compiled for, and Triton sees only its fields. The loads and stores
here take any that has `pieces`.
"""

from collections import namedtuple
from functools import cache
from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kinetrope.runtime import VECTOR, RowTile, Target, ceil_div, fit, power_of_2_above, power_of_2_below, strides_of

Pieces = tuple[tuple[int, int, int], ...]  # (first channel, channels, block size) of each piece
_tuple_type = cache(namedtuple)


class RowForm(NamedTuple):
    """For a kernel over rows that are cut into blocks. A program takes all of those, as `pieces`, or only one."""

    width: int
    block: int
    rows: int  # of a program
    align: int = 1
    pieces: Pieces | None = None
    rounding: str | None = None  # of a result in 8 bits

    def count_blocks(self, rows: int) -> int:
        """The programs for so many rows, if each takes one block."""
        return ceil_div(rows, self.rows) * ceil_div(self.width, self.block)


def whole(width: int) -> Pieces:
    return ((0, width, power_of_2_above(width)),)


def chunks(start: int, end: int, block: int) -> Pieces:
    return tuple((first, min(block, end - first), block) for first in range(start, end, block))


def alignment(*strides: int, vector: int = VECTOR) -> int:
    """How many elements, up to one 128-bit access, every stride is a multiple of."""
    common = gcd(vector, *strides)
    return common if common >= 4 else 1


def stride_tuple(axes: int, **given: Tensor | tuple[int, ...] | None) -> Any:
    """A kernel's `strides`, with a field for each of its tensors: the strides of so many `axes`, or those given."""
    strides = (x if isinstance(x, tuple) else strides_of(x, axes) for x in given.values())
    return _tuple_type("Strides", tuple(given))(*strides)


def row_arguments(x: Tensor, tile: RowTile, target: Target, rounding: str | None, **others: Any) -> dict[str, Any]:
    """For a kernel that takes whole rows of x `[B,S,C]` or `[T,C]`. The `others` are as for `stride_tuple`."""
    strides = stride_tuple(2, x=x, **others)
    align = alignment(*(step for each in strides for step in each[:2]))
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
        "strides": strides,
        "length": length,
        "FORM": RowForm(width, chunk, rows, align, pieces, rounding),
    }


@triton.jit
def locate_rows(length: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """A program's sample and tokens in that grid, and which of those exist."""
    tiles = tl.cdiv(length, FORM.rows)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    token = (tl.program_id(0) % tiles).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    return sample, token, token < length


@triton.jit
def clamp(x: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), most)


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
def load_pieces(rows: tl.tensor, valid: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """`rows` points at each row's first channel and, like `valid`, has a last axis of 1. Padding reads as 0."""
    PIECES: tl.constexpr = FORM.pieces
    pieces: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        channel = tl.arange(0, PIECES[i][2])
        mask = valid
        if PIECES[i][1] < PIECES[i][2]:
            mask = valid & (channel < PIECES[i][1])
        pieces += (tl.load(rows + (PIECES[i][0] + channel), mask=mask, other=0.0),)
    return pieces


@triton.jit
def load_shared_row(row: tl.tensor, FORM: tl.constexpr, valid: tl.tensor = None) -> tl.tuple:
    """Given `valid`, each of those rows reads it for itself, from L1. Sharing a copy would go through shared memory."""
    if valid is None:
        valid = tl.full((1, 1), True, tl.int1)
    return load_floats(row + tl.zeros(valid.shape, tl.int32), valid, FORM)


@triton.jit
def load_floats(rows: tl.tensor, valid: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    return cast_pieces(load_pieces(rows, valid, FORM), tl.float32)


@triton.jit
def load_rows(x: tl.tensor, strides: tl.tuple, place: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """`place` is a sample, its rows and which of those exist, as from `locate_rows`."""
    return load_floats(x + row_offsets(strides, place[0], place[1], FORM.align), place[2], FORM)


@triton.jit
def store_pieces(rows: tl.tensor, pieces: tl.tuple, valid: tl.tensor, FORM: tl.constexpr) -> None:
    PIECES: tl.constexpr = FORM.pieces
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
def sum_channels(pieces: tl.tuple) -> tl.tensor:
    """Each row's sum, keeping the axis. Pieces of one size are added first: a reduction may cost a barrier."""
    alike = pieces[0]
    for i in tl.static_range(1, len(pieces)):
        if pieces[i].shape[-1] == alike.shape[-1]:
            alike += pieces[i]
    total = tl.sum(alike, axis=-1, keep_dims=True)
    for i in tl.static_range(1, len(pieces)):
        if pieces[i].shape[-1] != alike.shape[-1]:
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
