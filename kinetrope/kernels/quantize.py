"""Quantising rows that no other kernel has just made."""

import triton
import triton.language as tl

from kinetrope.kernels.adaln import locate, row_arguments
from kinetrope.kernels.eight_bits import allocators, rounding, store_quantized
from kinetrope.kernels.rows import alignment, load_floats, row_offsets
from kinetrope.kernels.runtime.calls import AdaLNCall, QuantizeCall, strides_of
from kinetrope.kernels.runtime.launch import Plan, current_target, filling, prepare
from kinetrope.kernels.runtime.tuning import row_tile


@triton.jit(do_not_specialize=["index_stride", "length", "table_rows"])
def quantize_kernel(
    source: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    strides: tl.tuple,
    index_stride: tl.tensor,
    length: tl.tensor,
    table_rows: tl.tensor,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    sample, token, valid, _ = locate(None, index_stride, length, table_rows, ROWS)
    x, row = load_floats(source + row_offsets(strides, sample, token, ALIGN), valid, PIECES), sample * length + token
    store_quantized(out + row * WIDTH, out_scales + row, x, valid, PIECES, ROUNDING)


def plan_quantize(call: QuantizeCall) -> Plan:
    x, target, strides = call.x, current_target(call.x.device), strides_of(call.x, 2)
    launch = prepare(
        quantize_kernel,
        x.device,
        **row_arguments(AdaLNCall(x), row_tile("quantize", target, x.dtype, str(x.shape[-1])), target),
        strides=strides,
        ROUNDING=rounding(call.quantize, target),
        ALIGN=alignment(*strides),
    )
    return filling(launch, call, *allocators(x, call.quantize))
