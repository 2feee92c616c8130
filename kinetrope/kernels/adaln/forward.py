"""Gated residual, normalisation and modulation: one kernel, which leaves out whatever is None."""

import triton
import triton.language as tl

from kinetrope.kernels import rows
from kinetrope.kernels.adaln.call import AdaLNCall
from kinetrope.kernels.quantize.forward import allocators, rounding, store_quantized
from kinetrope.runtime import Plan, allocator, current_target, filling, prepare, row_tile


@triton.jit
def locate(
    index: tl.tensor, index_stride: tl.tensor, length: tl.tensor, table_rows: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """A program's sample and tokens, which of those exist, and the key by which each finds its conditioning."""
    sample, token, valid = rows.locate_rows(length, FORM)
    key = token
    if index is not None:
        key = tl.load(index + sample * index_stride + token, mask=valid, other=0).to(tl.int64)
        key = rows.clamp(key, table_rows - 1)  # nobody has checked it on a GPU
    return sample, token, valid, key


@triton.jit
def load_table(table: tl.tensor, layout: tl.tuple, keys: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """`layout` is the stride between samples, the stride between rows, and the keys that share a row."""
    sample, key, valid = keys
    row = tl.maximum(key, 0) // tl.maximum(layout[2], 1)  # a division that has no signs to mind is shorter
    return rows.load_rows(table, layout, (sample, row, valid), FORM)


@triton.jit
def normalise(x: tl.tuple, eps: tl.tensor, NORM: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """The normalised rows, their means and their inverse deviations."""
    PIECES: tl.constexpr = FORM.pieces
    if NORM == "layer":
        # Two passes over registers: E[x²] − E[x]² would cancel when the mean is large.
        mean = rows.sum_channels(x) / FORM.width
        centred: tl.tuple = ()
        for i in tl.static_range(len(PIECES)):
            centred += (tl.where(tl.arange(0, PIECES[i][2]) < PIECES[i][1], x[i] - mean, 0.0),)
    else:
        mean = tl.zeros((x[0].shape[0], 1), tl.float32)
        centred = x
    squares = rows.sum_channels(rows.multiply_pieces(centred, centred))
    inverse_deviation = tl.rsqrt(squares * (1.0 / FORM.width) + eps)
    return rows.scale_pieces(centred, inverse_deviation), mean, inverse_deviation


@triton.jit(do_not_specialize=["index_stride", "length", "table_rows"], do_not_specialize_on_alignment=["index"])
def adaln_kernel(
    source: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    index: tl.tensor,
    out_x: tl.tensor,
    out_y: tl.tensor,
    out_scales: tl.tensor,
    strides: tl.tuple,
    index_stride: tl.tensor,
    length: tl.tensor,
    table_rows: tl.tensor,
    eps: tl.float32,
    NORM: tl.constexpr,
    SHIFT_AS_SCALE: tl.constexpr,  # in its layout, so that their row is worked out once
    FORM: tl.constexpr,
) -> None:
    sample, token, exists, key = locate(index, index_stride, length, table_rows, FORM)
    # Rows past the end read the last one again: a masked load would first have its registers cleared.
    token, valid = tl.minimum(token, length - 1), tl.full(exists.shape, True, tl.int1)
    key = token.to(length.dtype) if index is None else key  # it is divided, which takes far longer in 64 bits
    place, keys, out_rows = (sample, token, valid), (sample, key, valid), (sample * length + token) * FORM.width
    x = rows.load_rows(source, strides.x, place, FORM)

    if branch is not None:
        update = rows.load_rows(branch, strides.branch, place, FORM)
        if gate is not None:
            update = rows.multiply_pieces(update, load_table(gate, strides.gate_layout, keys, FORM))
        rounded = rows.cast_pieces(rows.add_pieces(x, update), out_x.dtype.element_ty)
        rows.store_pieces(out_x + out_rows, rounded, exists, FORM)
        x = rows.cast_pieces(rounded, tl.float32)  # as the two ops would see it, were they called apart

    if NORM is not None:
        y, _, _ = normalise(x, eps, NORM, FORM)
        if weight is not None:
            y = rows.multiply_pieces(y, rows.load_shared_row(weight, FORM, valid))
        if bias is not None:
            y = rows.add_pieces(y, rows.load_shared_row(bias, FORM, valid))
        if scale is not None:
            y = rows.multiply_pieces(y, [1.0 + piece for piece in load_table(scale, strides.scale_layout, keys, FORM)])
        if shift is not None:
            layout = strides.scale_layout if SHIFT_AS_SCALE else strides.shift_layout
            y = rows.add_pieces(y, load_table(shift, layout, keys, FORM))
        if FORM.rounding is None:
            rows.store_pieces(out_y + out_rows, y, exists, FORM)
        else:
            store_quantized(out_y + out_rows, out_scales + sample * length + token, y, exists, FORM)


def plan_adaln(call: AdaLNCall) -> Plan:
    x, branch, norm = call.x, call.branch, call.norm
    target = current_target(x.device)
    layouts = call.layouts("gate", "scale", "shift")
    tile = row_tile("adaln", target, x.dtype, f"{x.shape[-1]}-{norm}{'' if branch is None else '-residual'}")
    arguments = rows.row_arguments(x, tile, target, rounding(call.quantize, target), branch=branch, **layouts)
    alike = layouts["shift_layout"] == layouts["scale_layout"]
    launch = prepare(adaln_kernel, x.device, **arguments, **call.kernel_arguments(), NORM=norm, SHIFT_AS_SCALE=alike)
    normalised = (None, None) if norm is None else allocators(x, call.quantize)
    return filling(launch, call, None if branch is None else allocator(x), *normalised)
