"""The gradients of the AdaLN ops.

One kernel goes along rows, for x and the branch. Every other gradient follows from three sums over each group of
tokens that share their conditioning, which a second kernel takes down the columns, with no atomics.
"""

from collections.abc import Callable
from math import lcm

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels import rows
from kinetrope.kernels.adaln.call import AdaLNBackwardCall
from kinetrope.kernels.adaln.forward import load_table, locate, normalise
from kinetrope.runtime import Plan, current_target, prepare
from kinetrope.runtime.tiles import builtin_row_tile, ceil_div, power_of_2_above


@triton.jit(do_not_specialize=["index_stride", "length", "table_rows"], do_not_specialize_on_alignment=["index"])
def adaln_backward_kernel(
    x_grad: tl.tensor,
    y_grad: tl.tensor,
    source: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    weight: tl.tensor,
    index: tl.tensor,
    out_x_grad: tl.tensor,
    out_branch_grad: tl.tensor,
    out_statistics: tl.tensor,
    strides: tl.tuple,
    index_stride: tl.tensor,
    length: tl.tensor,
    table_rows: tl.tensor,
    eps: tl.float32,
    NORM: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    sample, token, valid, key = locate(index, index_stride, length, table_rows, FORM)
    place, keys, row = (sample, token, valid), (sample, key, valid), sample * length + token

    if NORM is None:
        g = rows.load_rows(x_grad, strides.x_grad, place, FORM)
    else:
        x = rows.load_rows(source, strides.x, place, FORM)
        normalised, mean, inverse_deviation = normalise(x, eps, NORM, FORM)
        tl.store(out_statistics + 2 * row, mean, mask=valid)
        tl.store(out_statistics + 2 * row + 1, inverse_deviation, mask=valid)

        g = rows.load_rows(y_grad, strides.y_grad, place, FORM)
        if scale is not None:
            g = rows.multiply_pieces(g, [1.0 + piece for piece in load_table(scale, strides.scale_layout, keys, FORM)])
        if weight is not None:
            g = rows.multiply_pieces(g, rows.load_shared_row(weight, FORM, valid))
        along = rows.sum_channels(rows.multiply_pieces(g, normalised)) / FORM.width
        level = rows.sum_channels(g) / FORM.width if NORM == "layer" else 0.0
        projected: tl.tuple = ()
        for i in tl.static_range(len(g)):
            projected += (g[i] - level - normalised[i] * along,)
        g = rows.scale_pieces(projected, inverse_deviation)
        if x_grad is not None:
            g = rows.add_pieces(g, rows.load_rows(x_grad, strides.x_grad, place, FORM))

    rows.store_pieces(out_x_grad + row * FORM.width, g, valid, FORM)
    if out_branch_grad is not None:
        if gate is not None:
            g = rows.multiply_pieces(g, load_table(gate, strides.gate_layout, keys, FORM))
        rows.store_pieces(out_branch_grad + row * FORM.width, g, valid, FORM)


@triton.jit(do_not_specialize=["length", "group_tokens", "splits"])
def adaln_sums_kernel(
    x_grad: tl.tensor,
    y_grad: tl.tensor,
    source: tl.tensor,
    branch: tl.tensor,
    statistics: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    out_sums: tl.tensor,
    strides: tl.tuple,
    length: tl.tensor,
    group_tokens: tl.tensor,
    splits: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Σ dy, Σ dy · N(x) and Σ dx · branch over part of a group: consecutive tokens, or those `order` lists."""
    ALIGN: tl.constexpr = FORM.align
    COLUMN_TILES: tl.constexpr = (FORM.width + FORM.block - 1) // FORM.block
    column = tl.program_id(0) % COLUMN_TILES * FORM.block + tl.arange(0, FORM.block)
    part = (tl.program_id(0) // COLUMN_TILES).to(tl.int64)
    group = part // splits
    if order is not None:
        first = tl.load(bounds + group)
        count = tl.load(bounds + group + 1) - first
    else:
        first = group * group_tokens
        count = group_tokens
    end = first + count * (part % splits + 1) // splits

    shift_sum = tl.full((FORM.rows, FORM.block), 0, tl.float32)
    scale_sum = tl.full((FORM.rows, FORM.block), 0, tl.float32)
    gate_sum = tl.full((FORM.rows, FORM.block), 0, tl.float32)
    for start in range(first + count * (part % splits) // splits, end, FORM.rows):
        row = start + tl.arange(0, FORM.rows).to(tl.int64)[:, None]
        valid = row < end
        if order is not None:
            row = tl.load(order + row, mask=valid, other=0)
        sample = row // length
        token = row % length
        mask = valid & (column < FORM.width)
        if y_grad is not None:
            dy = tl.load(y_grad + rows.row_offsets(strides.y_grad, sample, token, ALIGN) + column, mask=mask, other=0.0)
            x = tl.load(source + rows.row_offsets(strides.x, sample, token, ALIGN) + column, mask=mask, other=0.0)
            mean = tl.load(statistics + 2 * row, mask=valid, other=0.0)
            inverse_deviation = tl.load(statistics + 2 * row + 1, mask=valid, other=0.0)
            shift_sum += dy.to(tl.float32)
            scale_sum += dy.to(tl.float32) * ((x.to(tl.float32) - mean) * inverse_deviation)
        if branch is not None:
            dx = tl.load(x_grad + row * FORM.width + column, mask=mask, other=0.0)
            branch_rows = branch + rows.row_offsets(strides.branch, sample, token, ALIGN)
            update = tl.load(branch_rows + column, mask=mask, other=0.0)
            gate_sum += dx.to(tl.float32) * update.to(tl.float32)

    out_sums += part * 3 * FORM.width + column
    tl.store(out_sums, tl.sum(shift_sum, axis=0), mask=column < FORM.width)
    tl.store(out_sums + FORM.width, tl.sum(scale_sum, axis=0), mask=column < FORM.width)
    tl.store(out_sums + 2 * FORM.width, tl.sum(gate_sum, axis=0), mask=column < FORM.width)


def plan_adaln_backward(call: AdaLNBackwardCall) -> Plan:
    """The plan returns the gradients of x, of the branch if there is one and, with `conditioning_grads`, of those
    of gate, scale, shift, weight and bias that are given."""
    x, target = call.x, current_target(call.x.device)
    tile, layouts = builtin_row_tile(target, vectors=3), call.layouts("gate", "scale")
    arguments = rows.row_arguments(x, tile, target, None, x_grad=call.x_grad, y_grad=call.y_grad, **layouts)
    launch = prepare(adaln_backward_kernel, x.device, **arguments, **call.kernel_arguments(), NORM=call.norm)
    group_sums = _plan_sums(call) if call.conditioning_grads else None

    def run(call: AdaLNBackwardCall) -> list[Tensor]:
        x, branch = call.x, call.branch
        dx = x.new_empty(x.shape)
        branch_grad = None if branch is None else branch.new_empty(branch.shape)
        statistics = None if call.norm is None else x.new_empty((*x.shape[:-1], 2), dtype=torch.float32)
        launch(call.x_grad, call.y_grad, x, call.gate, call.scale, call.weight, call.index, dx, branch_grad, statistics)
        grads = [dx] if branch_grad is None else [dx, branch_grad]
        if group_sums is not None:
            grads += _conditioning_grads(call, *group_sums(call, dx, statistics))
        return grads

    return run


def _plan_sums(call: AdaLNBackwardCall) -> Callable[..., list[Tensor]]:
    """The function returns the three sums as [samples, frames, C], or as [1, table rows, C] with an index."""
    x, target = call.x, current_target(call.x.device)
    length, width = x.shape[-2:]
    given = [table for table in call.tables if table is not None]
    if call.index is not None:
        samples, frames = 1, len(given[0])
    else:
        samples = x.shape[0] if x.dim() == 3 else 1
        frames = lcm(*(call.grid_of(table)[1] for table in given))
    columns = min(power_of_2_above(width), 256)
    tile_rows, column_tiles = 2048 // columns, ceil_div(width, columns)
    groups, tokens = max(samples * frames, 1), x.shape[:-1].numel()
    # Enough programs to fill the GPU, each with a few tiles to sum.
    splits = max(1, min(8 * target.processors // max(groups * column_tiles, 1), tokens // (4 * groups * tile_rows)))
    strides = rows.stride_tuple(2, y_grad=call.y_grad, x=x, branch=call.branch)
    sizes = {"strides": strides, "length": length, "group_tokens": length // max(frames, 1), "splits": splits}
    form = rows.RowForm(width, columns, tile_rows, rows.alignment(*strides.y_grad, *strides.x, *strides.branch))
    launch = prepare(adaln_sums_kernel, x.device, samples * frames * splits * column_tiles, warps=4, **sizes, FORM=form)

    def run(call: AdaLNBackwardCall, dx: Tensor, statistics: Tensor | None) -> list[Tensor]:
        index = call.index
        order = bounds = None
        if index is not None:
            keys, order = index.expand(dx.shape[:-1]).flatten().long().clamp(0, frames - 1).sort(stable=True)
            bounds = torch.searchsorted(keys, torch.arange(frames + 1, device=dx.device))
        sums = dx.new_empty((samples, frames, splits, 3, width), dtype=torch.float32)
        launch(dx, call.y_grad, call.x, None if call.gate is None else call.branch, statistics, order, bounds, sums)
        return list(sums.sum(2).unbind(2))

    return run


def _conditioning_grads(
    call: AdaLNBackwardCall, shift_sum: Tensor, scale_sum: Tensor, gate_sum: Tensor
) -> list[Tensor]:
    width, indexed = call.x.shape[-1], call.index is not None
    scale, weight, bias = call.scale, call.weight, call.bias

    def by_row(values: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """Both as [samples, table rows, groups per row, C], so that they broadcast."""
        samples, count = (1, len(table)) if indexed and table.dim() == 2 else call.grid_of(table)
        return values.unflatten(1, (count, values.shape[1] // max(count, 1))), table.reshape(samples, count, 1, width)

    def gradient(values: Tensor, table: Tensor) -> Tensor:
        values, table_rows = by_row(values, table)
        return values.sum_to_size(table_rows.shape).reshape(table.shape).to(table.dtype, copy=True).contiguous()

    def modulated(values: Tensor) -> Tensor:
        if scale is None:
            return values
        values, scale_rows = by_row(values, scale)
        # A row that no token names may hold anything.
        return (values * (1 + scale_rows.float())).where(values != 0, 0).flatten(1, 2)

    affine_sum = scale_sum if weight is None else scale_sum * weight
    affine_sum = affine_sum if bias is None else affine_sum + shift_sum * bias
    values = (gate_sum, affine_sum, shift_sum, modulated(scale_sum), modulated(shift_sum))
    pairs = zip(values, (*call.tables, weight, bias), strict=True)
    return [gradient(value, table) for value, table in pairs if table is not None]
