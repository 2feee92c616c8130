"""Rounding rows to 8 bits, in a kernel of its own or at the end of another. A row is its values times one scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.quantize.call import EIGHT_BITS, LEAST_DIVISOR, QuantizeCall
from kinetrope.kernels.rows import load_rows, locate_rows, row_arguments, store_pieces
from kinetrope.runtime import Allocator, Plan, Target, allocator, current_target, filling, prepare, row_tile

_LEAST_DIVISOR = tl.constexpr(LEAST_DIVISOR)
_MOST_INT8, _MOST_FP8 = map(tl.constexpr, EIGHT_BITS.values())


def rounding(dtype: torch.dtype | None, target: Target) -> str | None:
    """The `rounding` of a `RowForm`."""
    target.require(dtype)
    if dtype is not torch.float8_e4m3fn:
        return None if dtype is None else "int8"
    return "fp8-through-float16" if target.name == "sm_89" else "fp8"


def allocators(x: Tensor, dtype: torch.dtype | None) -> tuple[Allocator, Allocator | None]:
    """For a result like x, and for its scales if it is quantised."""
    if dtype is None:
        return allocator(x), None
    return allocator(x, dtype=dtype), allocator(x, [*x.shape[:-1], 1], dtype=torch.float32)


@triton.jit
def store_quantized(values: tl.tensor, scales: tl.tensor, rows: tl.tuple, valid: tl.tensor, FORM: tl.constexpr) -> None:
    """`values` may also point at plain bytes."""
    rounded, scale = quantize_rows(rows, tl.constexpr(FORM.rounding))
    store_pieces(values, [piece.to(values.dtype.element_ty, bitcast=True) for piece in rounded], valid, FORM)
    tl.store(scales, scale, mask=valid)


@triton.jit
def quantize_rows(rows: tl.tuple, ROUNDING: tl.constexpr) -> tl.tuple:
    """The values and scales of float32 pieces whose padding is 0, with the very bits that torch's division gives."""
    alike = tl.abs(rows[0])
    for i in tl.static_range(1, len(rows)):
        if rows[i].shape[-1] == alike.shape[-1]:  # these are joined first, since a reduction may cost a barrier
            alike = tl.maximum(alike, tl.abs(rows[i]), propagate_nan=tl.PropagateNan.ALL)
    bits = largest_bits(alike)
    for i in tl.static_range(1, len(rows)):
        if rows[i].shape[-1] != alike.shape[-1]:
            bits = tl.maximum(bits, largest_bits(rows[i]))
    return rounded_under(rows, bits, ROUNDING)


@triton.jit
def rounded_under(rows: tl.tuple, bits: tl.tensor, ROUNDING: tl.constexpr) -> tl.tuple:
    """The same, given the `largest_bits` of all that is to share a scale."""
    scale = tl.div_rn(bits.to(tl.float32, bitcast=True), _MOST_INT8 if ROUNDING == "int8" else _MOST_FP8)
    divisor = tl.maximum(scale, _LEAST_DIVISOR)
    inverse = tl.div_rn(1.0, divisor)
    return [_round(_divide(piece, divisor, inverse), ROUNDING) for piece in rows], scale


@triton.jit
def largest_bits(x: tl.tensor) -> tl.tensor:
    """`tl.max` of floats drops a NaN. As integers, magnitudes keep their order and NaN is the greatest."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis=-1, keep_dims=True)


@triton.jit
def _divide(x: tl.tensor, divisor: tl.tensor, inverse: tl.tensor) -> tl.tensor:
    """Markstein's correction rounds as a division does, in 3 instructions and not 9. 16-bit rows are full of ties."""
    guess = x * inverse
    return tl.fma(tl.fma(-guess, divisor, x), inverse, guess)


@triton.jit
def _round(x: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    if ROUNDING == "int8":
        # Adding 1.5 · 2²³ leaves the nearest integer in the low bits, at full rate where a conversion has a quarter.
        return (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        if ROUNDING == "fp8-through-float16":
            # There Triton first truncates to float16. Keeping a trace of the lost bits saves a near-tie from a tie.
            bits = x.to(tl.int32, bitcast=True)
            x = ((bits | ((bits & 0x1FFF) + 0x1FFF)) & -0x2000).to(tl.float32, bitcast=True)
        return x.to(tl.float8e4nv)


@triton.jit(do_not_specialize=["length"])
def quantize_kernel(
    source: tl.tensor, out: tl.tensor, out_scales: tl.tensor, strides: tl.tuple, length: tl.tensor, FORM: tl.constexpr
) -> None:
    sample, token, valid = locate_rows(length, FORM)
    x, row = load_rows(source, strides.x, (sample, token, valid), FORM), sample * length + token
    store_quantized(out + row * FORM.width, out_scales + row, x, valid, FORM)


def plan_quantize(call: QuantizeCall) -> Plan:
    x, target = call.x, current_target(call.x.device)
    tile = row_tile("quantize", target, x.dtype, str(x.shape[-1]))
    launch = prepare(quantize_kernel, x.device, **row_arguments(x, tile, target, rounding(call.quantize, target)))
    return filling(launch, call, *allocators(x, call.quantize))
