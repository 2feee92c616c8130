"""Each row's argmax and its softmax probability, a chunk at a time, so that the second look comes from L1."""

from math import e, inf, log2, nan
from typing import Any

import torch

from kinetrope.kernels.confidence.call import ConfidenceCall
from kinetrope.runtime import Plan
from kinetrope.runtime.cpu import vectors as vec
from kinetrope.runtime.cpu.launch import fresh, plan
from kinetrope.runtime.cpu.vectors import LANES

_CHUNK = 1024


@vec.helper
def _find(logits: Any, row: int, start: int, width: int, least: float) -> int:
    """The first token from `start` on whose logit is NaN or at least `least`."""
    for i in range(start, width, LANES):
        values = vec.load_or(logits, row + i, width - i, -inf)
        for j in range(LANES):
            if not vec.lane(values, j) < least:
                return i + j
    return 0


def confidence_rows(first: int, end: int, call: Any) -> None:
    logits, width = call.logits, call.width
    for number in range(first, end):
        row, rest = 0, number
        for axis in range(len(call.strides) - 1):
            row += rest % call.sizes[axis] * call.strides[axis]
            rest //= call.sizes[axis]
        row += rest * call.strides[-1]

        best, best_chunk, weight = -inf, 0, 0.0
        for chunk in range(0, width, _CHUNK):
            stop = vec.clamp(chunk + _CHUNK, 0, width)
            maxima = vec.spread(-inf)
            for i in range(chunk, stop, LANES):
                maxima = vec.larger(vec.load_or(logits, row + i, stop - i, -inf), maxima)
            if vec.largest(maxima) > best:
                weight *= vec.lane(vec.exp2((vec.spread(best) - vec.largest(maxima)) * call.scale), 0)
                best, best_chunk = vec.largest(maxima), chunk
            base, sums = vec.spread(0 if best == -inf else best), vec.spread(0)  # ruled-out tokens add 0, not NaN
            for i in range(chunk, stop, LANES):
                vec.prefetch(logits, row + i + 2 * _CHUNK)
                sums = sums + vec.exp2((vec.load_or(logits, row + i, stop - i, -inf) - base) * call.scale)
            weight += vec.total(sums)

        is_number = weight == weight
        token = _find(logits, row, best_chunk * is_number, width, best if is_number else inf)
        vec.store_index(call.out_tokens, number, token)
        vec.store(call.out_probabilities, number, 1, 1 / weight if weight > 0 else nan)


def plan_confidence(call: ConfidenceCall) -> Plan:
    logits, shape = call.logits, call.logits.shape[:-1]
    sizes, strides = call.row_axes
    new_probabilities, new_tokens = (fresh(logits, shape, dtype=dtype) for dtype in (torch.float32, torch.int64))
    outputs = {"out_probabilities": new_probabilities, "out_tokens": new_tokens}
    width, scale = logits.shape[-1], log2(e) / call.temperature
    return plan(confidence_rows, call, shape.numel(), outputs, width=width, sizes=sizes, strides=strides, scale=scale)
