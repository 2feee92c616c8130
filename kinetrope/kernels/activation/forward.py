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
    FORM: tl.constexpr,
) -> None:
    place = rows.locate_rows(length, FORM)
    sample, token, valid = place
    x = rows.load_rows(source, strides.x, place, FORM)
    if bias is not None:
        x = rows.add_pieces(x, rows.load_rows(bias, strides.bias, place, FORM))
    if residual is not None:
        x = rows.add_pieces(x, rows.load_rows(residual, strides.residual, place, FORM))
    y: tl.tuple = [activate(piece, EXPONENT) for piece in x]
    if up is not None:
        y = rows.multiply_pieces(y, rows.load_rows(up, strides.up, place, FORM))
    row = sample * length + token
    if FORM.rounding is None:
        rows.store_pieces(out + row * FORM.width, y, valid, FORM)
    else:
        store_quantized(out + row * FORM.width, out_scales + row, y, valid, FORM)


def plan_activation(call: ActivationCall) -> Plan:
    x, target = call.x, current_target(call.x.device)
    bias = None if call.bias is None else call.bias.unsqueeze(-2)  # a sample's tokens share it
    tile, bits = row_tile("activation", target, x.dtype, str(x.shape[-1])), rounding(call.quantize, target)
    arguments = rows.row_arguments(x, tile, target, bits, up=call.up, bias=bias, residual=call.residual)
    launch = prepare(activation_kernel, x.device, **arguments, EXPONENT=EXPONENTS.get(call.function))
    return filling(launch, call, *allocators(x, call.quantize))
