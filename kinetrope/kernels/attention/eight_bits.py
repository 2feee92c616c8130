"""Flash attention's inner loop over a past that is held in 8 bits.

FORM.past is "int8" or "fp8", for which each tile is widened as it is loaded, or "int8-scores". That is for a GeForce,
whose tensor cores take INT8 four times as fast as 16 bits summed in float32, and float16 summed in float16 twice.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels.attention.loop import Scale, add_products, row_products, weigh
from kinetrope.kernels.quantize.rounding import quantize_rows
from kinetrope.kernels.rows import cast_pieces, load_pieces, scale_pieces

_SCALES_AT_ONCE = tl.constexpr(1024)


class QuantizedRun(NamedTuple):
    k: tl.tensor
    v: tl.tensor
    k_scales: tl.tensor
    v_scales: tl.tensor


@triton.jit
def attend_8bit(
    state: tl.tuple,
    q: tl.tuple,
    run: QuantizedRun,
    length: tl.tensor,
    tiles: tl.tuple,
    scale: Scale,
    FORM: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    start, end = tl.maximum(tiles[0], 0) * FORM.keys, tl.minimum(tiles[1] * FORM.keys, length)
    middle = tl.maximum(start, tl.minimum(tiles[1], length // FORM.keys) * FORM.keys)
    q_scales, unit = None, None
    if FORM.past == "int8-scores":
        q, q_scales = quantize_rows(cast_pieces(q, tl.float32), "int8")
        unit = _largest(run.v_scales, start, end)
    state = _fold(state, q, q_scales, unit, run, start, middle, scale, FORM, PIECES, False)
    return _fold(state, q, q_scales, unit, run, middle, end, scale, FORM, PIECES, True)


@triton.jit
def _largest(scales: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """In units of this no value passes 127, so a tile's sum neither overflows float16 nor sinks below its range."""
    largest = tl.full((_SCALES_AT_ONCE,), 2.0**-126, tl.float32)
    for first in tl.range(start, end, _SCALES_AT_ONCE, num_stages=1):
        token = first + tl.arange(0, _SCALES_AT_ONCE)
        largest = tl.maximum(largest, tl.load(scales + token, mask=token < end, other=0.0))
    return tl.max(largest)


@triton.jit
def _fold(
    state: tl.tuple,
    q: tl.tuple,
    q_scales: tl.tensor,
    unit: tl.tensor,
    run: QuantizedRun,
    start: tl.tensor,
    end: tl.tensor,
    scale: Scale,
    FORM: tl.constexpr,
    PIECES: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    weighted, highest, total = state
    key = tl.arange(0, FORM.keys)
    for first in tl.range(start, end, FORM.keys, num_stages=1 if MASKED else None):
        present = key < end - first if MASKED else tl.full((FORM.keys,), True, tl.int1)
        place = tl.cast(first, tl.int64) * FORM.head_dim + key[:, None] * FORM.head_dim
        keys = load_pieces(run.k + place, present[:, None], PIECES)
        k_scales = tl.load(run.k_scales + first + key, mask=present, other=0.0)
        if q_scales is None:
            scores = row_products(q, _widened(keys, k_scales, q[0].dtype, FORM), FORM)
        else:
            products = tl.full((FORM.queries, FORM.keys), 0, tl.int32)
            for i in tl.static_range(len(q)):
                products = tl.dot(q[i], tl.trans(keys[i]), products, out_dtype=tl.int32)
            scores = products.to(tl.float32) * k_scales[None, :] * q_scales
        if MASKED:
            scores = tl.where(present[None, :], scores, float("-inf"))
        weights, decay, highest, total = weigh(scores, highest, total, scale, FORM, False)
        if not FORM.bounded:
            weighted = scale_pieces(weighted, decay[:, None])

        values = load_pieces(run.v + place, present[:, None], PIECES)
        v_scales = tl.load(run.v_scales + first + key, mask=present, other=0.0)
        if q_scales is None:
            weighted = add_products(weighted, weights, _widened(values, v_scales, q[0].dtype, FORM), FORM)
        else:
            halves = _widened(values, v_scales * (1.0 / unit), tl.float16, FORM)
            flushed: tl.tuple = ()
            for i in tl.static_range(len(halves)):
                in_tile = tl.dot(weights.to(tl.float16), halves[i], out_dtype=tl.float16)
                flushed += (weighted[i] + in_tile.to(tl.float32) * unit,)
            weighted = flushed
    return weighted, highest, total


@triton.jit
def _widened(rows: tl.tuple, scales: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    wide: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        values = rows[i].to(tl.float8e4nv, bitcast=True) if FORM.past == "fp8" else rows[i]
        scaled = values.to(tl.float32) * scales[:, None]
        if not FORM.wgmma:  # a sum of one number keeps the compiler from widening the whole tile in every warp
            scaled = tl.sum(scaled[:, :, None], axis=2)
        wide += (scaled.to(DTYPE),)
    return wide
