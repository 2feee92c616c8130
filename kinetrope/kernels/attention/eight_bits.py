"""Flash attention's inner loop over keys that are held in 8 bits.

For a ring's past, FORM.past is "int8" or "fp8", for which each tile is widened as it is loaded, or "int8-scores". That
is for a GeForce, whose tensor cores take INT8 four times as fast as 16 bits summed in float32, and float16 summed in
float16 twice. For the keys of `packing.py` it is "packed": the scores are INT8 too, and the values come in float16.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels.attention.call import KEYS_OF_A_SCALE
from kinetrope.kernels.attention.loop import Query, add_products, decayed, row_products, weigh
from kinetrope.kernels.quantize.forward import quantize_rows
from kinetrope.kernels.rows import cast_pieces, load_pieces, load_shared_row, multiply_pieces, sum_channels

PACKED_TILE = tl.constexpr(KEYS_OF_A_SCALE)
_SCALES_AT_ONCE = tl.constexpr(1024)


class QuantizedRun(NamedTuple):
    k: tl.tensor
    v: tl.tensor
    k_scales: tl.tensor
    v_scales: tl.tensor  # or None, as is the next
    k_offsets: tl.tensor
    unmasked: tl.tensor  # as in a `KeyRun`, as are the next two
    length: tl.tensor
    limit: tl.tensor  # or None


@triton.jit
def attend_8bit(state: tl.tuple, query: Query, run: QuantizedRun, tiles: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    start, end = tl.maximum(tiles[0], 0) * FORM.keys, tl.minimum(tiles[1] * FORM.keys, run.length)
    middle = tl.maximum(start, tl.minimum(tiles[1], run.unmasked // FORM.keys) * FORM.keys)
    q, q_scales, bias, unit = query.pieces, None, None, 1.0
    if run.k_offsets is not None:  # before q is rounded, or they would multiply its error
        bias = tl.sum(sum_channels(multiply_pieces(q, load_shared_row(run.k_offsets, FORM))), 1)
    if FORM.past == "int8-scores" or FORM.past == "packed":
        q, q_scales = quantize_rows(cast_pieces(q, tl.float32), "int8")
    if FORM.past == "int8-scores":
        unit = _largest(run.v_scales, start, end)
    operands = q, q_scales, bias, unit, query.scale
    state = _fold(state, operands, run, (start, middle), FORM, False)
    return _fold(state, operands, run, (middle, end), FORM, True)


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
    state: tl.tuple, operands: tl.tuple, run: QuantizedRun, span: tl.tuple, FORM: tl.constexpr, MASKED: tl.constexpr
) -> tl.tuple:
    weighted, highest, total = state
    q, q_scales, bias, unit, scale = operands
    MAY_BE_BLIND: tl.constexpr = MASKED and run.limit is not None
    key, end = tl.arange(0, FORM.keys), span[1]
    for first in tl.range(span[0], end, FORM.keys, num_stages=1 if MASKED else None):
        present = key < end - first if MASKED else tl.full((FORM.keys,), True, tl.int1)
        place = tl.cast(first, tl.int64) * FORM.head_dim + key[:, None] * FORM.head_dim
        keys = load_pieces(run.k + place, present[:, None], FORM)
        if FORM.past != "packed":
            k_scales = tl.load(run.k_scales + first + key, mask=present, other=0.0)
        if q_scales is None:
            scores = row_products(q, widened(keys, k_scales, q[0].dtype, FORM), FORM)
        else:
            products = tl.full((FORM.queries, FORM.keys), 0, tl.int32)
            for i in tl.static_range(len(q)):
                products = tl.dot(q[i], tl.trans(keys[i]), products, out_dtype=tl.int32)
            if FORM.past == "packed":
                scores = products.to(tl.float32) * (tl.load(run.k_scales + first // PACKED_TILE) * q_scales)
            else:
                scores = products.to(tl.float32) * k_scales[None, :] * q_scales
        if MASKED:
            seen = present[None, :] if run.limit is None else key[None, :] < (run.limit - first)[:, None]
            scores = tl.where(seen, scores, float("-inf"))
        weights, decay, highest, total = weigh(scores, highest, total, scale, FORM, MAY_BE_BLIND, bias)
        weighted = decayed(weighted, decay, FORM)

        values = load_pieces(run.v + place, present[:, None], FORM)
        if FORM.past != "packed":
            v_scales = tl.load(run.v_scales + first + key, mask=present, other=0.0)
            values = widened(values, v_scales * (1.0 / unit), tl.float16 if FORM.half_sums else q[0].dtype, FORM)
        if FORM.half_sums:
            flushed: tl.tuple = ()
            for i in tl.static_range(len(values)):
                in_tile = tl.dot(weights.to(tl.float16), values[i], out_dtype=tl.float16)
                flushed += (weighted[i] + in_tile.to(tl.float32) * unit,)
            weighted = flushed
        else:
            weighted = add_products(weighted, weights, values, FORM)
    return weighted, highest, total


@triton.jit
def widened(rows: tl.tuple, scales: tl.tensor, DTYPE: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    wide: tl.tuple = ()
    for i in tl.static_range(len(rows)):
        values = rows[i].to(tl.float8e4nv, bitcast=True) if FORM.past == "fp8" else rows[i]
        scaled = values.to(tl.float32) * scales[:, None]
        if not FORM.wgmma:  # a sum of one number keeps the compiler from widening the whole tile in every warp
            scaled = tl.sum(scaled[:, :, None], axis=2)
        wide += (scaled.to(DTYPE),)
    return wide
