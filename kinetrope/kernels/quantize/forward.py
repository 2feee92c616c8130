"""Quantising rows that no other kernel has just made."""

import triton
import triton.language as tl

from kinetrope.kernels.quantize.call import QuantizeCall
from kinetrope.kernels.quantize.rounding import allocators, rounding, store_quantized
from kinetrope.kernels.rows import load_rows, locate_rows, row_arguments, stride_arguments
from kinetrope.runtime import Plan, current_target, filling, prepare, row_tile


@triton.jit(do_not_specialize=["length"])
def quantize_kernel(
    source: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    source_strides: tl.tuple,
    length: tl.tensor,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    sample, token, valid = locate_rows(length, ROWS)
    x, row = load_rows(source, source_strides, (sample, token, valid), PIECES, ALIGN), sample * length + token
    store_quantized(out + row * WIDTH, out_scales + row, x, valid, PIECES, ROUNDING)


def plan_quantize(call: QuantizeCall) -> Plan:
    x, target = call.x, current_target(call.x.device)
    grid = row_arguments(x, row_tile("quantize", target, x.dtype, str(x.shape[-1])), target)
    arguments = grid | stride_arguments(2, source=x)
    launch = prepare(quantize_kernel, x.device, **arguments, ROUNDING=rounding(call.quantize, target))
    return filling(launch, call, *allocators(x, call.quantize))
