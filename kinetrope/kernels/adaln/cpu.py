"""Gated residual, normalisation and modulation. A row is read from memory once, and then again from the cache."""

from math import inf
from typing import Any

import torch

from kinetrope.kernels.adaln.call import AdaLNCall
from kinetrope.kernels.quantize.cpu import then_quantizing
from kinetrope.runtime.cpu.launch import fresh, plan
from kinetrope.runtime.cpu.vectors import (
    LANES,
    clamp,
    either,
    fma,
    helper,
    lane,
    load,
    load_index,
    load_or,
    prefetch,
    rsqrt,
    spread,
    store,
    total,
)
from kinetrope.runtime.launch import Plan, strides_of


@helper
def _table_row(layout: tuple[int, ...], sample: int, key: int) -> int:
    return sample * layout[0] + key // layout[2] * layout[1]


def adaln_rows(first: int, end: int, call: Any) -> None:
    width = call.width
    for row in range(first, end):
        sample, token = row // call.length, row % call.length
        key = token
        if call.index is not None:
            key = load_index(call.index, sample * call.index_stride + token)
            key = clamp(key, 0, call.table_rows - 1)  # nobody has checked it in a compiled graph
        x_row = sample * call.strides[0] + token * call.strides[1]
        branch_row = sample * call.branch_strides[0] + token * call.branch_strides[1]
        gate_row, out_row = _table_row(call.gate_layout, sample, key), row * width

        sums, squares = spread(0), spread(0)
        for i in range(0, width, LANES):
            prefetch(call.out_y, out_row + i)
            x = load(call.x, x_row + i, width - i)
            if call.branch is not None:
                update = load(call.branch, branch_row + i, width - i)
                x = x + update if call.gate is None else fma(update, load(call.gate, gate_row + i, width - i), x)
                x = store(call.out_x, out_row + i, width - i, x)  # as the two ops would see it, were they called apart
            sums, squares = sums + x, fma(x, x, squares)
        if call.out_y is None:
            continue

        source, source_row = either(call.out_x, call.x), x_row if call.branch is None else out_row
        mean = spread(total(sums) / width if call.centred else 0)
        level = lane(mean * mean, 0)
        variance = total(squares) / width - level
        if call.centred and not level < variance < inf:  # the difference has lost more than a bit
            squares = spread(0)
            for i in range(0, width, LANES):
                x = load_or(source, source_row + i, width - i, mean) - mean
                squares = fma(x, x, squares)
            variance = total(squares) / width
        inverse_deviation = rsqrt(variance + call.eps)

        scale_row, shift_row = _table_row(call.scale_layout, sample, key), _table_row(call.shift_layout, sample, key)
        for i in range(0, width, LANES):
            # The next row arrives while this one is written, and the other way round, so that memory is never idle.
            prefetch(call.x, x_row + call.strides[1] + i)
            prefetch(call.branch, branch_row + call.branch_strides[1] + i)
            y = load(source, source_row + i, width - i)
            y = (y - mean if call.centred else y) * inverse_deviation
            if call.weight is not None:
                y = y * load(call.weight, i, width - i)
            if call.bias is not None:
                y = y + load(call.bias, i, width - i)
            if call.scale is not None:
                y = fma(y, load(call.scale, scale_row + i, width - i), y)
            if call.shift is not None:
                y = y + load(call.shift, shift_row + i, width - i)
            store(call.out_y, out_row + i, width - i, y)


def plan_adaln(call: AdaLNCall) -> Plan:
    x, dtype = call.x, call.x.dtype if call.quantize is None else torch.float32
    kernel = plan(
        adaln_rows,
        call,
        x.shape[:-1].numel(),
        {
            "out_x": None if call.branch is None else fresh(x),
            "out_y": None if call.norm is None else fresh(x, dtype=dtype),
        },
        length=x.shape[-2],
        width=x.shape[-1],
        strides=strides_of(x, 2),
        branch_strides=strides_of(call.branch, 2),
        gate_layout=call.layout_of(call.gate),
        scale_layout=call.layout_of(call.scale),
        shift_layout=call.layout_of(call.shift),
        index_stride=strides_of(call.index, 1)[0],
        table_rows=call.table_rows,
        eps=float(call.eps),
        centred=call.norm == "layer",
    )
    return then_quantizing(kernel, call)
