"""Rows to 8 bits. A row is read from memory for its largest magnitude, and then again from the cache."""

from typing import Any

import torch
from torch import Tensor

from kinetrope.kernels.quantize.call import EIGHT_BITS, LEAST_DIVISOR, QuantizeCall
from kinetrope.runtime import Plan, strides_of
from kinetrope.runtime.cpu.launch import fresh, plan_rows
from kinetrope.runtime.cpu.vectors import LANES, larger, larger_magnitude, largest_magnitude, load, spread, store


def quantize_rows(first: int, end: int, call: Any) -> None:
    width = call.width
    for row in range(first, end):
        start = row // call.length * call.strides[0] + row % call.length * call.strides[1]
        sizes = spread(0)
        for i in range(0, width, LANES):
            sizes = larger_magnitude(sizes, load(call.x, start + i, width - i))
        scale = store(call.out_scales, row, 1, spread(largest_magnitude(sizes)) / call.limit)
        divisor = larger(LEAST_DIVISOR, scale)
        for i in range(0, width, LANES):
            store(call.out_values, row * width + i, width - i, load(call.x, start + i, width - i) / divisor)


def plan_quantize(call: QuantizeCall) -> Plan:
    x, scales = call.x, (*call.x.shape[:-1], 1)
    outputs = {"out_values": fresh(x, dtype=call.quantize), "out_scales": fresh(x, scales, dtype=torch.float32)}
    return plan_rows(quantize_rows, call, outputs, strides=strides_of(x, 2), limit=EIGHT_BITS[call.quantize])


def then_quantizing(kernel: Plan, call: Any) -> Plan:
    """For a kernel that leaves in float32 the last output of a call that is to `quantize` it."""
    if call.quantize is None:
        return kernel
    quantize = plan_quantize(QuantizeCall(call.x.new_empty(call.x.shape, dtype=torch.float32), call.quantize))

    def run(call: Any) -> list[Tensor]:
        *others, y = kernel(call)
        return [*others, *quantize(QuantizeCall(y, call.quantize))]

    return run
