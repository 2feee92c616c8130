"""Each row's argmax and its softmax probability, in one read of the logits.

A step has some 32 rows, which would leave most processors idle. So a program takes one chunk of a row, whole in
registers, and a second launch merges the chunks. Rows of one chunk need no second launch.
"""

from math import e, log2, prod
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.confidence.call import ConfidenceCall
from kinetrope.kernels.rows import RowForm, aligned, alignment
from kinetrope.runtime import Plan, allocator, ceil_div, current_target, fit, power_of_2_above, prepare, row_tile

_MOST_CHUNKS = 2048  # the merge holds a row's chunks in registers
_MERGE_ELEMENTS = 128


@triton.jit
def best_of(values: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """Each row's largest value and the lowest token that has it, keeping the axis."""
    best = tl.max(values, 1, keep_dims=True)
    return best, tl.min(tl.where(values == best, tokens, 2**31 - 1), 1, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def confidence_kernel(
    source: tl.tensor,
    out_shares: tl.tensor,
    out_tokens: tl.tensor,
    out_best: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    rows: tl.tensor,
    scale: tl.float32,
    FORM: tl.constexpr,
) -> None:
    """Writes the probabilities to `out_shares` or, given `out_best`, each chunk's sum of exponentials."""
    CHUNKS: tl.constexpr = (FORM.width + FORM.block - 1) // FORM.block
    chunk = tl.program_id(0) % CHUNKS
    row = (tl.program_id(0) // CHUNKS).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    token = chunk * FORM.block + tl.arange(0, FORM.block)[None, :]
    rest = row
    for axis in tl.static_range(len(strides) - 1):
        source += rest % sizes[axis] * aligned(strides[axis], FORM.align)
        rest = rest // sizes[axis]
    source += rest * aligned(strides[len(strides) - 1], FORM.align)
    x = tl.load(source + token, mask=(row < rows) & (token < FORM.width), other=-float("inf")).to(tl.float32)
    x = tl.where(x != x, float("inf"), x)  # a GPU's max skips NaN, which would leave the row no token

    best, best_token = best_of(x, token)
    place = row * CHUNKS + chunk
    tl.store(out_tokens + place, best_token, mask=row < rows)
    if out_best is not None:
        tl.store(out_best + place, best, mask=row < rows)
        best = tl.where(best == -float("inf"), 0.0, best)  # a chunk that was filtered out adds 0, not NaN
    total = tl.sum(tl.exp2((x - best) * scale), 1, keep_dims=True)
    if out_best is None:
        total = tl.div_rn(1.0, total)
    tl.store(out_shares + place, total, mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def confidence_merge_kernel(
    chunk_totals: tl.tensor,
    chunk_tokens: tl.tensor,
    chunk_best: tl.tensor,
    out_probabilities: tl.tensor,
    out_tokens: tl.tensor,
    rows: tl.tensor,
    scale: tl.float32,
    FORM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)[:, None]
    chunk = tl.arange(0, FORM.block)[None, :]
    place, valid = row * FORM.width + chunk, (row < rows) & (chunk < FORM.width)
    maxima = tl.load(chunk_best + place, mask=valid, other=-float("inf"))
    best, best_token = best_of(maxima, tl.load(chunk_tokens + place, mask=valid, other=2**31 - 1))
    totals = tl.load(chunk_totals + place, mask=valid, other=0.0) * tl.exp2((maxima - best) * scale)
    tl.store(out_tokens + row, best_token, mask=row < rows)
    tl.store(out_probabilities + row, tl.div_rn(1.0, tl.sum(totals, 1, keep_dims=True)), mask=row < rows)


def plan_confidence(call: ConfidenceCall) -> Plan:
    logits = call.logits
    target = current_target(logits.device)
    shape, width = logits.shape[:-1], logits.shape[-1]
    rows, scale = prod(shape), log2(e) / call.temperature
    tile = row_tile("confidence", target, logits.dtype, str(width))
    chunk = min(power_of_2_above(width), max(tile.elements(target), power_of_2_above(ceil_div(width, _MOST_CHUNKS))))
    chunks, tile_rows = ceil_div(width, chunk), fit(max(tile.elements(target) // chunk, 1), rows, target)
    sizes, strides = call.row_axes
    form, block = RowForm(width, chunk, tile_rows, alignment(*strides)), power_of_2_above(chunks)
    merged = RowForm(chunks, block, max(_MERGE_ELEMENTS // block, 1))
    both: Any = {"device": logits.device, "rows": rows, "scale": scale}
    layout = both | {"sizes": sizes, "strides": strides}
    scan = prepare(confidence_kernel, programs=form.count_blocks(rows), warps=tile.warps, **layout, FORM=form)
    merge = prepare(confidence_merge_kernel, programs=merged.count_blocks(rows), warps=4, **both, FORM=merged)

    new_tokens, new_probabilities = (allocator(logits, shape, dtype=dtype) for dtype in (torch.int64, torch.float32))
    new_indices, new_floats = (allocator(logits, [rows * chunks], dtype=each) for each in (torch.int32, torch.float32))

    def run(call: ConfidenceCall) -> list[Tensor]:
        outputs = [new_probabilities(), new_tokens()]
        if chunks == 1:
            scan(call.logits, *outputs, None)
        else:
            parts = new_floats(), new_indices(), new_floats()
            scan(call.logits, *parts)
            merge(*parts, *outputs)
        return outputs

    return run
