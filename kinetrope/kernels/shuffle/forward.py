"""Pixel shuffles: moving values between a fine grid and a coarse one with more channels.

Each kernel goes either way, so each is its own backward. All load and store whole runs of memory and reorder on
chip, since a strided access would move 16 bits at a time.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kinetrope.kernels.rows import aligned, alignment, clamp
from kinetrope.kernels.shuffle.call import ImageShuffleCall, PackedShuffleCall
from kinetrope.runtime import VECTOR, ceil_div, current_target, fit, power_of_2_above, power_of_2_below, row_tile
from kinetrope.runtime.launch import Plan, Runner, allocator, filling, prepare, strides_of

_NARROW_PIXEL = 256  # channels of a coarse pixel up to which a tile can hold whole pixels
_NARROW_ROWS = tl.constexpr(2)  # for each program: they share the sums that find each element's place
_PLANAR_COLUMNS = 64  # 128 bytes of each coarse plane


class ShuffleForm(NamedTuple):
    """What a shuffle's kernel is compiled for. It weaves `runs` runs of elements into one, or takes that apart."""

    factor: int
    channels: int  # of the fine grid, or 0 where they are given at run time
    runs: int
    weave: bool
    rows: int  # of a program: cells, rows or pixels
    block: int  # the elements of each run that a program moves
    align: int


@triton.jit
def _interleave(
    runs: tl.tensor, woven: tl.tensor, valid: tl.tensor, first: tl.tensor, length: tl.tensor, FORM: tl.constexpr
) -> None:
    """Element x of run k is element `x · runs + k` of a woven row. Move a block of each, from `first` on.

    `runs` is [rows, runs padded to a power of two, 1]; `woven` and `valid` are [rows, 1].
    """
    ROWS: tl.constexpr = runs.shape[0]
    run = tl.arange(0, runs.shape[1])[None, :, None]
    element = first + tl.arange(0, FORM.block)
    mask = valid[:, :, None] & (run < FORM.runs) & (element < length)
    if runs.shape[1] == FORM.runs:
        place = first * FORM.runs + tl.arange(0, FORM.block * FORM.runs)
        woven_mask = valid & (place < length * FORM.runs)
        if FORM.weave:
            tile = tl.permute(tl.load(runs + element, mask=mask), (0, 2, 1))
            tl.store(woven + place, tl.reshape(tile, (ROWS, FORM.block * FORM.runs)), mask=woven_mask)
        else:
            tile = tl.reshape(tl.load(woven + place, mask=woven_mask), (ROWS, FORM.block, FORM.runs))
            tl.store(runs + element, tl.permute(tile, (0, 2, 1)), mask=mask)
    else:
        _copy(runs + element, woven[:, :, None] + element * FORM.runs + run, mask, FORM.weave)


@triton.jit
def _copy(left: tl.tensor, right: tl.tensor, mask: tl.tensor, RIGHTWARDS: tl.constexpr) -> None:
    if RIGHTWARDS:
        tl.store(right, tl.load(left, mask=mask), mask=mask)
    else:
        tl.store(left, tl.load(right, mask=mask), mask=mask)


@triton.jit
def _find_image(images: tl.tensor, count: tl.tensor, token: tl.tensor) -> tl.tuple:
    """The first token and the width of each token's image, by binary search of `images`, which lists both."""
    image = tl.zeros(token.shape, tl.int32)
    while count > 1:
        half = count // 2
        image = tl.where(tl.load(images + 2 * (image + half)) <= token, image + half, image)
        count -= half
    return tl.load(images + 2 * image), tl.load(images + 2 * image + 1)


@triton.jit(do_not_specialize=["cells", "image_count", "width"], do_not_specialize_on_alignment=["images", "rows"])
def packed_shuffle_kernel(
    source: tl.tensor,
    images: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    cells: tl.tensor,
    image_count: tl.tensor,
    width: tl.tensor,
    CHANNEL_MAJOR: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Rows of channels on both sides. A cell is one coarse token, which is factor² fine ones."""
    AREA: tl.constexpr = FORM.runs
    CHANNEL_TILES: tl.constexpr = (FORM.channels + FORM.block - 1) // FORM.block
    first = tl.program_id(0) % CHANNEL_TILES * FORM.block
    cell = (tl.program_id(0) // CHANNEL_TILES).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    valid = cell < cells
    # Images of one width stack into a single tall one, and need no table.
    if images is not None:
        start, columns = _find_image(images, image_count, cell * AREA)
    else:
        start, columns = 0, width
    within, across = cell - start // AREA, columns // FORM.factor
    corner = start + within // across * FORM.factor * columns + within % across * FORM.factor
    spot = tl.arange(0, triton.next_power_of_2(AREA))[None, :]
    token = corner + spot // FORM.factor * columns + spot % FORM.factor
    present = valid & (spot < AREA)
    if rows is not None:
        token = tl.load(rows + token, mask=present, other=0).to(tl.int64)
        token = clamp(token, cells.to(tl.int64) * AREA - 1)  # nobody has checked it on a GPU

    if FORM.weave:
        fine, coarse = source + token * aligned(stride, FORM.align), out + cell * (AREA * FORM.channels)
    else:
        fine, coarse = out + token * FORM.channels, source + cell * aligned(stride, FORM.align)
    if CHANNEL_MAJOR:
        _interleave(fine[:, :, None], coarse, valid, first, FORM.channels, FORM)
    else:
        channel = first + tl.arange(0, FORM.block)
        mask = present[:, :, None] & (channel < FORM.channels)
        _copy(fine[:, :, None] + channel, (coarse + spot * FORM.channels)[:, :, None] + channel, mask, FORM.weave)


@triton.jit(do_not_specialize=["image_stride", "channel_stride", "row_stride", "channels", "height", "width"])
def planar_shuffle_kernel(
    source: tl.tensor,
    out: tl.tensor,
    image_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """NCHW. A fine row weaves one row of `factor` coarse planes. `channels` is the fine count, the sizes coarse."""
    FACTOR: tl.constexpr = FORM.factor
    column_tiles = tl.cdiv(width, FORM.block)
    row_tiles = tl.cdiv(height * FACTOR, FORM.rows)
    first = tl.program_id(0) % column_tiles * FORM.block
    y = tl.program_id(0) // column_tiles % row_tiles * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    plane = (tl.program_id(0) // column_tiles // row_tiles).to(tl.int64)
    part = y % FACTOR * FACTOR + tl.arange(0, triton.next_power_of_2(FACTOR))[None, :]
    columns = aligned(width, FORM.align)

    source += plane // channels * aligned(image_stride, FORM.align)
    channel = plane % channels
    if not FORM.weave:
        fine = source + channel * aligned(channel_stride, FORM.align) + y * aligned(row_stride, FORM.align)
        coarse = out + ((plane * (FACTOR * FACTOR) + part) * height + y // FACTOR) * columns
    else:
        fine = out + (plane * height * FACTOR + y) * columns * FACTOR
        coarse = source + (channel * (FACTOR * FACTOR) + part) * aligned(channel_stride, FORM.align)
        coarse += y // FACTOR * aligned(row_stride, FORM.align)
    _interleave(coarse[:, :, None], fine, y < height * FACTOR, first, columns, FORM)


@triton.jit(do_not_specialize=["row_length", "rows"])
def narrow_shuffle_kernel(
    source: tl.tensor, out: tl.tensor, row_length: tl.tensor, rows: tl.tensor, FORM: tl.constexpr
) -> None:
    """Channels-last with too few channels to fill an access, such as RGB. A tile is some coarse pixels of one row,
    which is FACTOR runs of the fine grid, whose rows hold `row_length` elements."""
    FACTOR: tl.constexpr = FORM.factor
    CHANNELS: tl.constexpr = FORM.channels
    BLOCK: tl.constexpr = FORM.block
    FACTOR_BLOCK: tl.constexpr = triton.next_power_of_2(FACTOR)
    RUN: tl.constexpr = FORM.rows * FACTOR * CHANNELS
    length = aligned(row_length, FORM.align)
    tiles = tl.cdiv(length, RUN).to(tl.int32)
    first = (tl.program_id(0) % tiles).to(tl.int64) * RUN
    run = tl.minimum(length - first, RUN).to(tl.int32)

    i = tl.arange(0, FACTOR_BLOCK * BLOCK)
    line, along = tl.arange(0, FACTOR_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    if FORM.weave:
        origin = i % FORM.runs // FACTOR * BLOCK + (i // (FORM.runs * CHANNELS) * FACTOR + i % FACTOR) * CHANNELS
        origin += i // FORM.runs % CHANNELS
        origin = tl.where(i < RUN * FACTOR, origin, 0)
    else:
        pixel = i % BLOCK // CHANNELS
        origin = (pixel // FACTOR * CHANNELS + i % BLOCK % CHANNELS) * FORM.runs + i // BLOCK * FACTOR + pixel % FACTOR
        origin &= FACTOR_BLOCK * BLOCK - 1  # lanes that are not stored stay in bounds
    for turn in tl.static_range(_NARROW_ROWS):
        row = tl.program_id(0) // tiles * _NARROW_ROWS + turn
        coarse, coarse_mask = (row * length + first) * FACTOR + i, (row < rows) & (i < run * FACTOR)
        fine, fine_mask = (row * FACTOR * length + first) + line * length + along, (row < rows) & (along < run)
        if FORM.weave:
            tile = tl.reshape(tl.load(source + fine, mask=fine_mask & (line < FACTOR)), (FACTOR_BLOCK * BLOCK,))
            tl.store(out + coarse, tl.gather(tile, origin, axis=0), mask=coarse_mask)
        else:
            tile = tl.gather(tl.load(source + coarse, mask=coarse_mask), origin, axis=0)
            tl.store(out + fine, tl.reshape(tile, (FACTOR_BLOCK, BLOCK)), mask=fine_mask & (line < FACTOR))


def _prepare_packed(call: PackedShuffleCall) -> Runner:
    x, factor, target = call.x, call.factor, current_target(call.x.device)
    cells, channels = (call.shape[0], x.shape[1]) if call.down else (len(x), call.shape[1])
    (stride,) = strides_of(x, 1)
    tile = row_tile("shuffle", target, x.dtype, f"packed-{channels}-{factor}")
    area_block = power_of_2_above(factor * factor)
    # The largest power of two that divides the channels leaves no lane idle, if it fills a cache line.
    block = channels & -channels if channels % 64 == 0 else power_of_2_above(channels)
    block = max(1, min(block, tile.elements(target) // area_block))
    cell_block = fit(max(1, tile.elements(target) // (area_block * block)), cells, target)
    programs = ceil_div(cells, cell_block) * ceil_div(channels, block)
    form = ShuffleForm(factor, channels, factor**2, call.down, cell_block, block, alignment(stride))
    sizes: Any = {"stride": stride, "cells": cells, "width": call.width, "CHANNEL_MAJOR": call.order == "channel"}
    sizes["image_count"] = 1 if call.images is None else len(call.images)
    return prepare(packed_shuffle_kernel, x.device, programs, tile.warps, **sizes, FORM=form)


def plan_packed(call: PackedShuffleCall) -> Plan:
    return filling(_prepare_packed(call), call, allocator(call.x, call.shape))


def plan_image(call: ImageShuffleCall) -> Plan:
    x, factor, down, channels_last = call.x, call.factor, call.down, call.channels_last
    target = current_target(x.device)
    tile = row_tile("shuffle", target, x.dtype, f"{'nhwc' if channels_last else 'nchw'}-{factor}")
    images, channels, height, width = call.grid
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    factor_block = power_of_2_above(factor)

    if not channels_last:
        strides = strides_of(x, 3)
        rows = fit(max(1, tile.elements(target) // (factor_block * _PLANAR_COLUMNS)), height * factor, target)
        programs = images * channels * ceil_div(height * factor, rows) * ceil_div(width, _PLANAR_COLUMNS)
        form = ShuffleForm(factor, 0, factor, not down, rows, _PLANAR_COLUMNS, alignment(*strides, width))
        sizes: Any = {"channels": channels, "height": height, "width": width}
        sizes |= zip(("image_stride", "channel_stride", "row_stride"), strides, strict=True)
        launch = prepare(planar_shuffle_kernel, x.device, programs, tile.warps, **sizes, FORM=form)
    elif channels % VECTOR and channels * factor**2 <= _NARROW_PIXEL:
        pixels = fit(power_of_2_below(tile.elements(target) // (factor_block * factor * channels)), width, target)
        programs = ceil_div(images * height, _NARROW_ROWS.value) * ceil_div(width, pixels)
        row_length, block = width * factor * channels, power_of_2_above(pixels * factor * channels)
        form = ShuffleForm(factor, channels, factor**2, down, pixels, block, alignment(row_length))
        sizes = {"rows": images * height, "row_length": row_length}
        launch = prepare(narrow_shuffle_kernel, x.device, programs, tile.warps, **sizes, FORM=form)
    else:
        tokens = x.permute(0, 2, 3, 1).flatten(0, 2)
        packed = _prepare_packed(PackedShuffleCall(tokens, None, None, width * factor, factor, "channel", down))
        launch = lambda x, out: packed(x, None, None, out)  # noqa: E731
    return filling(launch, call, allocator(x, call.shape, memory_format=memory_format))
