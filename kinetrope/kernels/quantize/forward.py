"""Quantising rows that no other kernel has just made."""

import triton
import triton.language as tl

from kinetrope.kernels.quantize.call import QuantizeCall
from kinetrope.kernels.quantize.rounding import allocators, rounding, store_quantized
from kinetrope.kernels.rows import alignment, load_floats, locate_rows, row_arguments, row_offsets
from kinetrope.runtime.context import current_target
from kinetrope.runtime.launch import Plan, filling, prepare, strides_of
from kinetrope.runtime.tiles import row_tile


@triton.jit(do_not_specialize=["length"])
def quantize_kernel(
    source: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    strides: tl.tuple,
    length: tl.tensor,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    sample, token, valid = locate_rows(length, ROWS)
    x, row = load_floats(source + row_offsets(strides, sample, token, ALIGN), valid, PIECES), sample * length + token
    store_quantized(out + row * WIDTH, out_scales + row, x, valid, PIECES, ROUNDING)


def plan_quantize(call: QuantizeCall) -> Plan:
    x, target, strides = call.x, current_target(call.x.device), strides_of(call.x, 2)
    launch = prepare(
        quantize_kernel,
        x.device,
        **row_arguments(x, row_tile("quantize", target, x.dtype, str(x.shape[-1])), target),
        strides=strides,
        ROUNDING=rounding(call.quantize, target),
        ALIGN=alignment(*strides),
    )
    return filling(launch, call, *allocators(x, call.quantize))
