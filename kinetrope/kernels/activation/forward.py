"""An MLP's activation. SiLU and GELU's tanh form are both x / (1 + 2^p(x)), for an odd polynomial p; ReLU has none."""

from typing import Any

import triton
import triton.language as tl

from kinetrope.kernels.activation.call import EXPONENTS, ActivationCall
from kinetrope.kernels.quantize.rounding import allocators, rounding, store_quantized
from kinetrope.kernels.rows import (
    add_pieces,
    alignment,
    load_floats,
    locate_rows,
    multiply_pieces,
    row_arguments,
    row_offsets,
    store_pieces,
)
from kinetrope.runtime.context import current_target
from kinetrope.runtime.launch import Plan, filling, prepare, strides_of
from kinetrope.runtime.tiles import row_tile


@triton.jit
def activate(x: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    if EXPONENT is None:
        return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    else:
        exponent = x * EXPONENT[0] if EXPONENT[1] == 0 else x * (EXPONENT[0] + x * x * EXPONENT[1])
        return x / (1.0 + tl.exp2(exponent))


@triton.jit(do_not_specialize=["length"])
def activation_kernel(
    source: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    strides: tl.tuple,
    up_strides: tl.tuple,
    bias_strides: tl.tuple,
    residual_strides: tl.tuple,
    length: tl.tensor,
    EXPONENT: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    sample, token, valid = locate_rows(length, ROWS)
    x = load_floats(source + row_offsets(strides, sample, token, ALIGN), valid, PIECES)
    if bias is not None:
        x = add_pieces(x, load_floats(bias + row_offsets(bias_strides, sample, token, ALIGN), valid, PIECES))
    if residual is not None:
        x = add_pieces(x, load_floats(residual + row_offsets(residual_strides, sample, token, ALIGN), valid, PIECES))
    y: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        y += (activate(x[i], EXPONENT),)
    if up is not None:
        y = multiply_pieces(y, load_floats(up + row_offsets(up_strides, sample, token, ALIGN), valid, PIECES))
    row = sample * length + token
    if ROUNDING is None:
        store_pieces(out + row * WIDTH, y, valid, PIECES)
    else:
        store_quantized(out + row * WIDTH, out_scales + row, y, valid, PIECES, ROUNDING)


def plan_activation(call: ActivationCall) -> Plan:
    x, target = call.x, current_target(call.x.device)
    strides: dict[str, Any] = {"strides": strides_of(x, 2), "up_strides": strides_of(call.up, 2)}
    strides |= {"bias_strides": (*strides_of(call.bias, 1), 0), "residual_strides": strides_of(call.residual, 2)}
    launch = prepare(
        activation_kernel,
        x.device,
        **row_arguments(x, row_tile("activation", target, x.dtype, str(x.shape[-1])), target),
        **strides,
        EXPONENT=EXPONENTS.get(call.function),
        ROUNDING=rounding(call.quantize, target),
        ALIGN=alignment(*(stride for pair in strides.values() for stride in pair)),
    )
    return filling(launch, call, *allocators(x, call.quantize))
