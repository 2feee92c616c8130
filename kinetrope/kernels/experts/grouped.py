"""A linear layer with a matrix for each run of rows, as in a mixture of experts.

A program multiplies one tile of a group's rows by one band of that group's matrix, so an empty group's is never read.
A band is a run of outputs and the depth a run of inputs: a GEMM's BLOCK_N and BLOCK_K, as tuning files name them.
"""

import itertools

import torch
import triton
import triton.language as tl

from kinetrope.kernels.activation.call import EXPONENTS
from kinetrope.kernels.activation.forward import activate
from kinetrope.kernels.experts.call import FEW_ROWS, GroupedCall
from kinetrope.kernels.quantize.call import bits_of
from kinetrope.kernels.quantize.linear import ProductForm, add_row_products, product_of
from kinetrope.kernels.rows import aligned, alignment, clamp, stride_tuple
from kinetrope.runtime import INTERPRETER, VECTOR, ProductTile, Target, ceil_div, choose_tile, current_target
from kinetrope.runtime.launch import Plan, Runner, allocator, filling, prepare, strides_of

_MOST_SEARCHED = tl.constexpr(1024)  # ends that a program holds at once


@triton.jit
def find_rows(ends: tl.tensor, tile: tl.tensor, rows: tl.tensor, GROUPS: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    """A tile's group, its first row and the group's end. The rows past the last end are group `GROUPS`.

    Group g's tiles start at number `start // ROWS + g`. That leaves each group room for a ragged tile, and needs no
    running sum. One wide load of the ends takes less time than a binary search's chain of them.
    """
    SEARCH: tl.constexpr = triton.next_power_of_2(GROUPS if GROUPS < _MOST_SEARCHED else _MOST_SEARCHED)
    group = 0
    for first in range(0, GROUPS, SEARCH):
        each = first + tl.arange(0, SEARCH)
        end_of_each = clamp(tl.load(ends + each, mask=each < GROUPS).to(tl.int64), rows)
        group += tl.sum(((each < GROUPS) & (end_of_each // ROWS + each < tile)).to(tl.int32))
    start = clamp(tl.load(ends + group - 1, mask=group > 0, other=0).to(tl.int64), rows)
    end = tl.where(group < GROUPS, clamp(tl.load(ends + group, mask=group < GROUPS).to(tl.int64), rows), rows)
    return group, start % ROWS + (tile - group) * ROWS, end


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["ends", "x_scales"])
def grouped_linear_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    ends: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    rows: tl.tensor,
    GROUPS: tl.constexpr,
    REPEATS: tl.constexpr,
    EXPONENT: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """If they are given, row r reads x's row `sources[r] // REPEATS`, and writes row `places[r]`.

    With an activation's EXPONENT, a matrix has twice the outputs: gates, and below them what those multiply.
    """
    BANDS: tl.constexpr = (FORM.outputs + FORM.band - 1) // FORM.band
    group, first, end = find_rows(ends, (tl.program_id(0) // BANDS).to(tl.int64), rows, GROUPS, FORM.rows)
    if (first >= 0) & (first < end):  # ends that fall, which nothing checks on a GPU, can make it negative
        row = first + tl.arange(0, FORM.rows)[:, None]
        output = tl.program_id(0) % BANDS * FORM.band + tl.arange(0, FORM.band)
        channel = tl.arange(0, FORM.depth)[None, :]
        source = row if sources is None else tl.load(sources + row, mask=row < end, other=0) // REPEATS
        inputs = x + source * aligned(strides.x[0], FORM.align) + channel
        matrix = weight + group * aligned(strides.weight[0], FORM.align)
        band = matrix + output[:, None] * aligned(strides.weight[1], FORM.align) + channel
        # Transposed, since wgmma needs 64 rows on its left and only 8 columns on its right, and a group has few rows.
        total = tl.full((FORM.band, FORM.rows), 0, tl.int32 if FORM.product == "int8" else tl.float32)
        up = tl.full((FORM.band, FORM.rows), 0, tl.float32)
        for done in range(0, tl.where(group < GROUPS, FORM.inputs, 0), FORM.depth):
            is_output, is_row = output[:, None] < FORM.outputs, row < end
            if FORM.inputs % FORM.depth != 0:
                is_output, is_row = is_output & (done + channel < FORM.inputs), is_row & (done + channel < FORM.inputs)
            left = tl.load(band + done, mask=is_output, other=0.0)
            right = tl.load(inputs + done, mask=is_row, other=0.0)
            total = add_row_products(total, left, right, FORM)
            if EXPONENT is not None:
                up_band = band + FORM.outputs * aligned(strides.weight[1], FORM.align)
                left = tl.load(up_band + done, mask=is_output, other=0.0)
                up = add_row_products(up, left, right, FORM)
        y = total.to(tl.float32)
        if x_scales is not None:
            has_row = (row < end) & (group < GROUPS)
            y *= tl.trans(tl.load(x_scales + source * strides.x_scales[0], mask=has_row, other=0.0))
        if weight_scales is not None:
            scales = weight_scales + group * strides.scales[0] + output[:, None].to(tl.int64) * strides.scales[1]
            has_scale = (output[:, None] < FORM.outputs) & (group < GROUPS)
            y *= tl.load(scales, mask=has_scale, other=0.0)
            if EXPONENT is not None:
                up *= tl.load(scales + FORM.outputs * strides.scales[1], mask=has_scale, other=0.0)
        if EXPONENT is not None:
            y = activate(y, EXPONENT) * up
        target = row if places is None else tl.load(places + row, mask=row < end, other=0).to(tl.int64)
        place = out + target * FORM.outputs + output[None, :]
        tl.store(place, tl.trans(y).to(out.dtype.element_ty), mask=(row < end) & (output[None, :] < FORM.outputs))


def plan_grouped_linear(call: GroupedCall) -> Plan:
    new_output = allocator(call.x, [len(call.x), call.weight.shape[1]], dtype=call.dtype)
    return filling(prepare_grouped(call), call, None, None, new_output)


def prepare_grouped(call: GroupedCall, repeats: int = 1, gated: bool = False) -> Runner:
    """Each row of x counts `repeats` times."""
    x, weight, target = call.x, call.weight, current_target(call.weight.device)
    target.require(weight.dtype)
    (groups, outputs, inputs), rows = weight.shape, len(x) * repeats
    x_stride, x_scales = strides_of(x, 1), strides_of(call.x_scales, 1)
    strides = stride_tuple(2, x=x_stride, weight=weight, x_scales=x_scales, scales=call.weight_scales)
    tile = _tile(target, x.dtype, weight.dtype, rows // groups)
    product = "tf32" if call.tf32 else "ieee"
    if call.x_scales is not None:
        product = product_of(x.dtype, call.dtype, target)
    if gated:  # two bands are loaded, into the shared memory of one
        outputs //= 2
        tile = tile._replace(band=tile.band // 2) if tile.band > 64 else tile._replace(depth=tile.depth // 2)
    align = alignment(*strides.x, *strides.weight, vector=16 if weight.dtype.itemsize == 1 else VECTOR)
    form = ProductForm(*tile[:3], inputs, outputs, product, align)
    programs = (rows // tile.rows + groups + 1) * ceil_div(outputs, tile.band) if rows else 0
    sizes = {"strides": strides, "rows": rows, "GROUPS": groups, "REPEATS": repeats, "FORM": form}
    exponent = EXPONENTS["silu"] if gated else None
    return prepare(grouped_linear_kernel, weight.device, programs, tile.warps, tile.stages, **sizes, EXPONENT=exponent)


def _tile(target: Target, dtype: torch.dtype, weights: torch.dtype, rows: int) -> ProductTile:
    """`rows` is a group's mean. With few, the time goes in reading weights, and narrow bands keep more in flight."""
    if target is INTERPRETER:
        return ProductTile(64, 256, 256, 4, 1)
    if dtype is torch.float32:
        return ProductTile(FEW_ROWS if rows < FEW_ROWS else 32, 64, 32, 4, 2)
    stages = 2 if target.name == "gfx942" else 3
    builtin = ProductTile(FEW_ROWS, 64, 128, 4, stages) if rows < FEW_ROWS else ProductTile(64, 128, 64, 4, stages)
    others = [
        ProductTile(builtin.rows, band, depth, 4, stages)
        for band, depth, stages in itertools.product((64, 128), (64, 128), (2, 3, 4))
        if 2 * stages * (builtin.rows + band) * depth <= target.shared_bytes
    ]
    return choose_tile(f"grouped/{bits_of(weights)}/{'few' if rows < FEW_ROWS else 'many'}", target, builtin, others)
