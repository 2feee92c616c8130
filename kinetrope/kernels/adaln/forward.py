"""Gated residual, normalisation and modulation: one kernel, which leaves out whatever is None."""

import triton
import triton.language as tl

from kinetrope.kernels.adaln.call import AdaLNCall
from kinetrope.kernels.quantize.rounding import allocators, rounding, store_quantized
from kinetrope.kernels.rows import (
    add_pieces,
    alignment,
    cast_pieces,
    load_floats,
    locate_rows,
    multiply_pieces,
    row_arguments,
    row_offsets,
    scale_pieces,
    store_pieces,
    sum_channels,
)
from kinetrope.runtime.context import current_target
from kinetrope.runtime.launch import Plan, allocator, filling, prepare, strides_of
from kinetrope.runtime.tiles import row_tile


@triton.jit
def locate(
    index: tl.tensor, index_stride: tl.tensor, length: tl.tensor, table_rows: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """A program's sample and tokens, which of those exist, and the key by which each finds its conditioning."""
    sample, token, valid = locate_rows(length, ROWS)
    key = token
    if index is not None:
        key = tl.load(index + sample * index_stride + token, mask=valid, other=0).to(tl.int64)
        key = tl.minimum(tl.maximum(key, 0), table_rows - 1)  # nobody has checked it on a GPU
    return sample, token, valid, key


@triton.jit
def load_conditioning(
    table: tl.tensor,
    layout: tl.tuple,
    sample: tl.tensor,
    key: tl.tensor,
    valid: tl.tensor,
    PIECES: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tuple:
    """`layout` is the stride between samples, the stride between rows, and the keys that share a row."""
    row = tl.maximum(key, 0) // tl.maximum(layout[2], 1)  # a division that has no signs to mind is shorter
    return load_floats(table + row_offsets(layout, sample, row, ALIGN), valid, PIECES)


@triton.jit
def load_shared(vector: tl.tensor, valid: tl.tensor, PIECES: tl.constexpr) -> tl.tuple:
    # Every row reads it for itself, from L1. Sharing one copy would go through shared memory.
    return load_floats(vector + tl.zeros(valid.shape, tl.int32), valid, PIECES)


@triton.jit
def normalise(x: tl.tuple, eps: tl.tensor, NORM: tl.constexpr, WIDTH: tl.constexpr, PIECES: tl.constexpr) -> tl.tuple:
    """The normalised rows, their means and their inverse deviations."""
    if NORM == "layer":
        # Two passes over registers: E[x²] − E[x]² would cancel when the mean is large.
        mean = sum_channels(x, PIECES) / WIDTH
        centred: tl.tuple = ()
        for i in tl.static_range(len(PIECES)):
            centred += (tl.where(tl.arange(0, PIECES[i][2]) < PIECES[i][1], x[i] - mean, 0.0),)
    else:
        mean = tl.zeros((x[0].shape[0], 1), tl.float32)
        centred = x
    inverse_deviation = tl.rsqrt(sum_channels(multiply_pieces(centred, centred), PIECES) * (1.0 / WIDTH) + eps)
    return scale_pieces(centred, inverse_deviation), mean, inverse_deviation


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
    branch_strides: tl.tuple,
    gate_layout: tl.tuple,
    scale_layout: tl.tuple,
    shift_layout: tl.tuple,
    index_stride: tl.tensor,
    length: tl.tensor,
    table_rows: tl.tensor,
    eps: tl.float32,
    NORM: tl.constexpr,
    ROUNDING: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    sample, token, exists, key = locate(index, index_stride, length, table_rows, ROWS)
    # Rows past the end read the last one again: a masked load would first have its registers cleared.
    token, valid = tl.minimum(token, length - 1), tl.full(exists.shape, True, tl.int1)
    key = token.to(length.dtype) if index is None else key  # it is divided, which takes far longer in 64 bits
    out_rows = (sample * length + token) * WIDTH
    x = load_floats(source + row_offsets(strides, sample, token, ALIGN), valid, PIECES)

    if branch is not None:
        update = load_floats(branch + row_offsets(branch_strides, sample, token, ALIGN), valid, PIECES)
        if gate is not None:
            update = multiply_pieces(update, load_conditioning(gate, gate_layout, sample, key, valid, PIECES, ALIGN))
        rounded = cast_pieces(add_pieces(x, update), out_x.dtype.element_ty)
        store_pieces(out_x + out_rows, rounded, exists, PIECES)
        x = cast_pieces(rounded, tl.float32)  # as the two ops would see it, were they called apart

    if NORM is not None:
        y, _, _ = normalise(x, eps, NORM, WIDTH, PIECES)
        if weight is not None:
            y = multiply_pieces(y, load_shared(weight, valid, PIECES))
        if bias is not None:
            y = add_pieces(y, load_shared(bias, valid, PIECES))
        if scale is not None:
            y = times_one_plus(y, load_conditioning(scale, scale_layout, sample, key, valid, PIECES, ALIGN))
        if shift is not None:
            layout = scale_layout if shift_layout is None else shift_layout
            y = add_pieces(y, load_conditioning(shift, layout, sample, key, valid, PIECES, ALIGN))
        if ROUNDING is None:
            store_pieces(out_y + out_rows, y, exists, PIECES)
        else:
            store_quantized(out_y + out_rows, out_scales + sample * length + token, y, exists, PIECES, ROUNDING)


@triton.jit
def times_one_plus(y: tl.tuple, scale: tl.tuple) -> tl.tuple:
    scaled: tl.tuple = ()
    for i in tl.static_range(len(y)):
        scaled += (y[i] * (1.0 + scale[i]),)
    return scaled


def plan_adaln(call: AdaLNCall) -> Plan:
    x, branch, norm = call.x, call.branch, call.norm
    target = current_target(x.device)
    strides, branch_strides = strides_of(x, 2), strides_of(branch, 2)
    layouts = [call.layout_of(table) for table in call.tables]
    tile = row_tile("adaln", target, x.dtype, f"{x.shape[-1]}-{norm}{'' if branch is None else '-residual'}")
    launch = prepare(
        adaln_kernel,
        x.device,
        **row_arguments(x, tile, target),
        index_stride=strides_of(call.index, 1)[0],
        table_rows=call.table_rows,
        strides=strides,
        branch_strides=branch_strides,
        gate_layout=layouts[0],
        scale_layout=layouts[1],
        shift_layout=None if layouts[2] == layouts[1] else layouts[2],  # then their row is worked out once
        eps=float(call.eps),
        NORM=norm,
        ROUNDING=rounding(call.quantize, target),
        ALIGN=alignment(*strides, *branch_strides, *(stride for layout in layouts for stride in layout[:2])),
    )
    normalised = (None, None) if norm is None else allocators(x, call.quantize)
    return filling(launch, call, None if branch is None else allocator(x), *normalised)
