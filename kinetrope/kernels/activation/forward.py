"""An MLP's activation. SiLU and GELU's tanh form are both x / (1 + 2^p(x)), for an odd polynomial p; ReLU has none."""

import triton
import triton.language as tl

from kinetrope.kernels import rows
from kinetrope.kernels.activation.call import EXPONENTS, ActivationCall
from kinetrope.kernels.quantize.forward import allocators, rounding, store_quantized
from kinetrope.runtime import Plan, current_target, filling, prepare, row_tile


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
    length: tl.tensor,
    EXPONENT: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    place = rows.locate_rows(length, ROWS)
    sample, token, valid = place
    x = rows.load_rows(source, strides.x, place, PIECES, ALIGN)
    if bias is not None:
        x = rows.add_pieces(x, rows.load_rows(bias, strides.bias, place, PIECES, ALIGN))
    if residual is not None:
        x = rows.add_pieces(x, rows.load_rows(residual, strides.residual, place, PIECES, ALIGN))
    y: tl.tuple = [activate(piece, EXPONENT) for piece in x]
    if up is not None:
        y = rows.multiply_pieces(y, rows.load_rows(up, strides.up, place, PIECES, ALIGN))
    row = sample * length + token
    if ROUNDING is None:
        rows.store_pieces(out + row * WIDTH, y, valid, PIECES)
    else:
        store_quantized(out + row * WIDTH, out_scales + row, y, valid, PIECES, ROUNDING)


def plan_activation(call: ActivationCall) -> Plan:
    x, target = call.x, current_target(call.x.device)
    bias = None if call.bias is None else call.bias.unsqueeze(-2)  # a sample's tokens share it
    launch = prepare(
        activation_kernel,
        x.device,
        **rows.row_arguments(x, row_tile("activation", target, x.dtype, str(x.shape[-1])), target),
        **rows.stride_arguments(2, x=x, up=call.up, bias=bias, residual=call.residual),
        EXPONENT=EXPONENTS.get(call.function),
        ROUNDING=rounding(call.quantize, target),
    )
    return filling(launch, call, *allocators(x, call.quantize))
