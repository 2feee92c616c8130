"""Each row's argmax and its softmax probability, a chunk at a time, so that the second look comes from L1."""

from math import e, inf, log2, nan
from typing import Any

import torch

from kinetrope.kernels.confidence.call import ConfidenceCall
from kinetrope.runtime.cpu.launch import fresh, plan
from kinetrope.runtime.cpu.vectors import (
    LANES,
    clamp,
    exp2,
    helper,
    lane,
    larger,
    largest,
    load_or,
    prefetch,
    spread,
    store,
    store_index,
    total,
)
from kinetrope.runtime.launch import Plan

_CHUNK = 1024


@helper
def _find(logits: Any, row: int, start: int, width: int, least: float) -> int:
    """The first token from `start` on whose logit is NaN or at least `least`."""
    for i in range(start, width, LANES):
        values = load_or(logits, row + i, width - i, -inf)
        for j in range(LANES):
            if not lane(values, j) < least:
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
            stop = clamp(chunk + _CHUNK, 0, width)
            maxima = spread(-inf)
            for i in range(chunk, stop, LANES):
                maxima = larger(load_or(logits, row + i, stop - i, -inf), maxima)
            if largest(maxima) > best:
                weight *= lane(exp2((spread(best) - largest(maxima)) * call.scale), 0)
                best, best_chunk = largest(maxima), chunk
            base, sums = spread(0 if best == -inf else best), spread(0)  # ruled-out tokens add 0, not NaN
            for i in range(chunk, stop, LANES):
                prefetch(logits, row + i + 2 * _CHUNK)
                sums = sums + exp2((load_or(logits, row + i, stop - i, -inf) - base) * call.scale)
            weight += total(sums)

        is_number = weight == weight
        store_index(
            call.out_tokens, number, _find(logits, row, best_chunk * is_number, width, best if is_number else inf)
        )
        store(call.out_probabilities, number, 1, 1 / weight if weight > 0 else nan)


def plan_confidence(call: ConfidenceCall) -> Plan:
    logits, shape = call.logits, call.logits.shape[:-1]
    sizes, strides = call.row_axes
    return plan(
        confidence_rows,
        call,
        shape.numel(),
        {
            "out_probabilities": fresh(logits, shape, dtype=torch.float32),
            "out_tokens": fresh(logits, shape, dtype=torch.int64),
        },
        width=logits.shape[-1],
        sizes=sizes,
        strides=strides,
        scale=log2(e) / call.temperature,
    )
