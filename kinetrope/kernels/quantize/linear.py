"""A linear layer on 8-bit tensor cores, with the scales and the bias applied before the store."""

from itertools import product
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kinetrope.kernels.quantize.call import QuantizedLinearCall, bits_of
from kinetrope.kernels.rows import add_product, aligned, alignment, stride_tuple
from kinetrope.runtime import INTERPRETER, ProductTile, Target, ceil_div, choose_tile, current_target, fit
from kinetrope.runtime.launch import Plan, allocator, filling, prepare

_STRIPE = tl.constexpr(8)  # tiles of rows that take each band in turn, so that L2 holds both sides
LONGEST_SUM = tl.constexpr(2**16)  # of INT8 products, with room to spare in int32


class ProductForm(NamedTuple):
    """What a linear layer's kernel is compiled for."""

    rows: int  # of its `ProductTile`, as are the next two
    band: int
    depth: int
    inputs: int
    outputs: int
    product: str  # how `add_row_products` multiplies
    align: int


def product_of(operands: torch.dtype, result: torch.dtype, target: Target) -> str:
    """The `product` of two operands in 8 bits."""
    target.require(operands)
    if operands is torch.int8:
        return "int8"
    if result is torch.float32 or target is INTERPRETER:
        return "float16"  # FP8 tensor cores sum in some 14 bits, which a float32 result would show
    return "fp8-scaled" if target.name == "sm_120" else "fp8"


@triton.jit
def add_row_products(total: tl.tensor, a: tl.tensor, b: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """`total + a @ bᵀ`. For INT8 the total is int32."""
    PRODUCT: tl.constexpr = FORM.product
    if PRODUCT == "ieee" or PRODUCT == "tf32":  # b is not quantised, and any 8-bit value of a is exact in its dtype
        return add_product(total, a.to(b.dtype), tl.trans(b), PRODUCT)
    elif PRODUCT == "int8":
        return tl.dot(a, tl.trans(b), total, out_dtype=tl.int32)
    elif PRODUCT == "float16":
        return tl.dot(a.to(tl.float16), tl.trans(b.to(tl.float16)), total)
    elif PRODUCT == "fp8-scaled":
        # On sm_120 only the block-scaled instruction runs at full rate. 127 is its code for a scale of 1.
        a_ones = tl.full((a.shape[0], a.shape[1] // 32), 127, tl.uint8)
        b_ones = tl.full((b.shape[0], b.shape[1] // 32), 127, tl.uint8)
        return tl.dot_scaled(a, a_ones, "e4m3", tl.trans(b), b_ones, "e4m3", total)
    else:
        # Each step sums apart, so that the few bits lose little. The compiler would fold a plain `+` into the product.
        return tl.fma(tl.dot(a, tl.trans(b)), 1.0, total)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["x_scales"])
def quantized_linear_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    BANDS: tl.constexpr = (FORM.outputs + FORM.band - 1) // FORM.band
    first_tile, place = tl.program_id(0) // (_STRIPE * BANDS) * _STRIPE, tl.program_id(0) % (_STRIPE * BANDS)
    height = tl.minimum(tl.cdiv(rows, FORM.rows) - first_tile, _STRIPE)
    row = (first_tile + place % height).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)
    output = (place // height * FORM.band + tl.arange(0, FORM.band)).to(tl.int64)
    # Past an end the last row is read again, so that the loop needs no mask.
    read_row, read_output = tl.minimum(row, rows - 1), output
    if FORM.outputs % FORM.band != 0:
        read_output = tl.minimum(output, FORM.outputs - 1)
    channel = tl.arange(0, FORM.depth)[None, :]
    inputs = x + read_row[:, None] * aligned(strides.x[0], FORM.align) + channel
    band = weight + read_output[:, None] * aligned(strides.weight[0], FORM.align) + channel

    y = tl.full((FORM.rows, FORM.band), 0, tl.float32)
    for start in range(0, FORM.inputs, LONGEST_SUM):
        total = tl.full((FORM.rows, FORM.band), 0, tl.int32 if FORM.product == "int8" else tl.float32)
        for done in range(start, tl.minimum(start + LONGEST_SUM, FORM.inputs), FORM.depth):
            if FORM.inputs % FORM.depth == 0:
                left, right = tl.load(inputs + done), tl.load(band + done)
            else:
                left = tl.load(inputs + done, mask=done + channel < FORM.inputs, other=0.0)
                right = tl.load(band + done, mask=done + channel < FORM.inputs, other=0.0)
            total = add_row_products(total, left, right, FORM)
        y += total.to(tl.float32)

    y *= tl.load(x_scales + read_row * strides.x_scales[0])[:, None]
    y *= tl.load(weight_scales + read_output * strides.weight_scales[0])[None, :]
    if bias is not None:
        y += tl.load(bias + read_output).to(tl.float32)[None, :]
    valid = (row < rows)[:, None] & (output < FORM.outputs)[None, :]
    tl.store(out + row[:, None] * FORM.outputs + output[None, :], y.to(out.dtype.element_ty), mask=valid)


def plan_quantized_linear(call: QuantizedLinearCall) -> Plan:
    x, target = call.x, current_target(call.x.device)
    (rows, inputs), outputs = x.shape, len(call.weight)
    tile = _tile(target, x.dtype, rows, outputs)
    tile = tile._replace(rows=fit(tile.rows, rows, target, least=16), band=fit(tile.band, outputs, target, least=16))
    strides = stride_tuple(1, x=x, weight=call.weight, x_scales=call.x_scales, weight_scales=call.weight_scales)
    align = alignment(*strides.x, *strides.weight, vector=16)
    form = ProductForm(*tile[:3], inputs, outputs, product_of(x.dtype, call.dtype, target), align)
    programs = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.band)
    sizes: Any = {"strides": strides, "rows": rows, "FORM": form}
    launch = prepare(quantized_linear_kernel, x.device, programs, tile.warps, tile.stages, **sizes)
    return filling(launch, call, allocator(x, [rows, outputs], dtype=call.dtype))


def _tile(target: Target, dtype: torch.dtype, rows: int, outputs: int) -> ProductTile:
    """The largest tile that still gives nearly every processor one."""
    if target is INTERPRETER:
        return ProductTile(256, 256, 256, 4, 1)
    stages = 2 if target.name == "gfx942" else 3
    many = ceil_div(rows, 128) * ceil_div(outputs, 128) >= 0.9 * target.processors
    builtin = ProductTile(128, 128, 128, 8, stages) if many else ProductTile(64, 128, 128, 4, stages)
    others = [
        ProductTile(height, band, depth, warps, stages)
        for height, band, warps in ((64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8))
        for depth, stages in product((64, 128), (2, 3, 4))
        if stages * (height + band) * depth <= target.shared_bytes
    ]
    return choose_tile(f"quantized-linear/{bits_of(dtype)}/{'many' if many else 'some'}", target, builtin, others)
