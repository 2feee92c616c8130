"""Pixel shuffles. Each weaves several runs of elements into one, or takes such a run apart.

Element x of run k is element `x · runs + k` of the woven run. Elements move as integers, so any dtype is exact.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from kinetrope.kernels.shuffle.call import ImageShuffleCall, PackedShuffleCall
from kinetrope.runtime import Plan, named_strides
from kinetrope.runtime.cpu import vectors as vec
from kinetrope.runtime.cpu.launch import WORD, Buffer, Constant, fresh, plan
from kinetrope.runtime.cpu.vectors import LANES, address, clamp, load_index, primitive, shuffle, store_index

_MOST_RUNS = 16  # that the registers hold at once; more move one element at a time
_PIXEL_LANES = 4  # for RGB and the like


@primitive(Buffer("int64"), types.Literal)
def _new_offsets(builder: Any, count: int) -> Any:
    return builder.bitcast(cgutils.alloca_once(builder, WORD, size=count), cgutils.voidptr_t)


@primitive(types.void, Buffer, Buffer, Buffer, types.int64, types.int64, *[types.Literal] * 3)
def _move(
    builder: Any, apart: Any, offsets: Any, woven: Any, start: Any, i: Any, runs: int, lanes: int, weave: bool
) -> None:
    """Elements i to i + lanes of each run. The runs begin at `offsets` in `apart`, and at `start` in `woven`."""
    element = ir.IntType(8 * woven[0].itemsize)
    first = builder.add(start, builder.mul(i, WORD(runs)))

    def place_of(run: Any, kind: Any) -> Any:
        return address(builder, apart, builder.add(builder.load(address(builder, offsets, run, WORD)), i), kind)

    if lanes == 1 and runs > _MOST_RUNS:
        with cgutils.for_range(builder, WORD(runs)) as loop:
            ends = place_of(loop.index, element), address(builder, woven, builder.add(first, loop.index), element)
            builder.store(builder.load(ends[not weave], align=1), ends[weave], align=1)
        return
    places = [place_of(WORD(run), ir.VectorType(element, lanes)) for run in range(runs)]
    whole = address(builder, woven, first, ir.VectorType(element, lanes * runs))
    if weave:
        parts = [builder.load(place, align=1) for place in places]
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
        order = (j % runs * lanes + j // runs for j in range(lanes * runs))
        builder.store(shuffle(builder, parts[0], parts[0], order), whole, align=1)
    else:
        values = builder.load(whole, align=1)
        for run, place in enumerate(places):
            builder.store(shuffle(builder, values, values, range(run, lanes * runs, runs)), place, align=1)


@vec.helper
def _move_runs(call: Any, apart: Any, offsets: Any, woven: Any, start: int, length: int) -> None:
    if length >= call.lanes:
        for i in range(0, length, call.lanes):
            # The last vector overlaps the one before.
            _move(apart, offsets, woven, start, clamp(i, 0, length - call.lanes), call.runs, call.lanes, call.weave)
    else:
        for i in range(length):
            _move(apart, offsets, woven, start, i, call.runs, 1, call.weave)


def packed_shuffle_cells(first: int, end: int, call: Any) -> None:
    """A cell is one coarse token, which is factor² fine ones."""
    factor, area, channels = call.factor, call.runs, call.channels
    offsets, image, start, width = _new_offsets(call.runs), 0, 0, call.width
    for cell in range(first, end):
        while image < call.image_count and load_index(call.images, 2 * image) <= cell * area:
            start, width = load_index(call.images, 2 * image), load_index(call.images, 2 * image + 1)
            image += 1
        within, columns = cell - start // area, width // factor
        corner = start + within // columns * factor * width + within % columns * factor
        for spot in range(area):
            token = corner + spot // factor * width + spot % factor
            if call.rows is not None:
                token = clamp(load_index(call.rows, token), 0, call.tokens - 1)  # unchecked in a compiled graph
            if call.channel_major:
                store_index(offsets, spot, token * call.stride)
            else:
                vec.copy(call.out, (cell * area + spot) * channels, call.x, token * call.stride, channels)
        if call.channel_major:
            _move_runs(call, call.x, offsets, call.out, cell * area * channels, channels)


def planar_shuffle_rows(first: int, end: int, call: Any) -> None:
    """NCHW. A fine row weaves one row of `factor` coarse planes. `channels` is the fine count, the sizes are coarse."""
    factor, offsets = call.runs, _new_offsets(call.runs)
    for row in range(first, end):
        plane, y = row // (call.height * factor), row % (call.height * factor)
        image, channel = plane // call.channels, plane % call.channels
        for run in range(factor):
            part = (channel * factor + y % factor) * factor + run
            coarse = call.coarse_strides
            store_index(offsets, run, image * coarse[0] + part * coarse[1] + y // factor * coarse[2])
        start = image * call.fine_strides[0] + channel * call.fine_strides[1] + y * call.fine_strides[2]
        if call.weave:
            _move_runs(call, call.x, offsets, call.out, start, call.width)
        else:
            _move_runs(call, call.out, offsets, call.x, start, call.width)


def pixel_shuffle_rows(first: int, end: int, call: Any) -> None:
    """Channels-last. A coarse pixel weaves the channels of factor² fine ones."""
    factor, channels, offsets = call.factor, call.channels, _new_offsets(call.runs)
    fine, coarse = (call.x, call.out) if call.weave else (call.out, call.x)
    line = call.width * factor * channels
    for row in range(first, end):
        for x in range(call.width):
            for spot in range(call.runs):
                fine_row, fine_column = row * factor + spot // factor, x * factor + spot % factor
                store_index(offsets, spot, fine_row * line + fine_column * channels)
            start = (row * call.width + x) * call.runs * channels
            if channels <= call.pixel_lanes <= (call.width - x) * channels:
                # One short vector holds the pixel. What it writes past the end, the next pixel overwrites.
                _move(fine, offsets, coarse, start, 0, call.runs, call.pixel_lanes, call.weave)
            else:
                _move_runs(call, fine, offsets, coarse, start, channels)


def _weaving(runs: int, weave: bool) -> dict[str, Any]:
    lanes = LANES if runs <= 4 else LANES // 2 if runs <= _MOST_RUNS else 1
    return {"runs": Constant(runs), "lanes": Constant(lanes), "weave": weave}


def plan_packed(call: PackedShuffleCall) -> Plan:
    x, area = call.x, call.factor**2
    return plan(
        packed_shuffle_cells,
        call,
        len(x) // area,
        {"out": fresh(x, call.shape)},
        tokens=len(x),
        channels=x.shape[1],
        stride=x.stride(0),
        width=call.width,
        image_count=0 if call.images is None else len(call.images),
        factor=Constant(call.factor),
        channel_major=call.order == "channel",
        **_weaving(area, True),
    )


def plan_image(call: ImageShuffleCall) -> Plan:
    x, factor, (images, channels, height, width) = call.x, call.factor, call.grid
    sizes: dict[str, Any] = {"channels": channels, "width": width}
    if call.channels_last:
        sizes |= {"factor": Constant(factor), "pixel_lanes": Constant(_PIXEL_LANES if factor**2 <= _MOST_RUNS else 1)}
        outputs = {"out": fresh(x, call.shape, memory_format=torch.channels_last)}
        return plan(pixel_shuffle_rows, call, images * height, outputs, **sizes, **_weaving(factor**2, call.down))
    out = torch.empty(call.shape, device="meta")
    fine, coarse = (x, out) if call.down else (out, x)
    sizes |= {"height": height, **named_strides(3, fine=fine, coarse=coarse), **_weaving(factor, not call.down)}
    return plan(planar_shuffle_rows, call, images * channels * height * factor, {"out": fresh(x, call.shape)}, **sizes)
