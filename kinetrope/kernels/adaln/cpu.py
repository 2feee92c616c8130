"""Gated residual, normalisation and modulation. A row is read from memory once, and then again from the cache."""

from math import inf
from typing import Any

import torch

from kinetrope.kernels.adaln.call import AdaLNCall
from kinetrope.kernels.quantize.cpu import then_quantizing
from kinetrope.runtime import Plan, named_strides
from kinetrope.runtime.cpu import vectors as vec
from kinetrope.runtime.cpu.launch import fresh, plan_rows
from kinetrope.runtime.cpu.vectors import LANES


@vec.helper
def _table_row(layout: tuple[int, ...], sample: int, key: int) -> int:
    return sample * layout[0] + key // layout[2] * layout[1]


def adaln_rows(first: int, end: int, call: Any) -> None:
    width = call.width
    for row in range(first, end):
        sample, token = row // call.length, row % call.length
        key = token
        if call.index is not None:
            key = vec.load_index(call.index, sample * call.index_stride + token)
            key = vec.clamp(key, 0, call.table_rows - 1)  # nobody has checked it in a compiled graph
        x_row = sample * call.x_strides[0] + token * call.x_strides[1]
        branch_row = sample * call.branch_strides[0] + token * call.branch_strides[1]
        gate_row, out_row = _table_row(call.gate_layout, sample, key), row * width

        sums, squares = vec.spread(0), vec.spread(0)
        for i in range(0, width, LANES):
            vec.prefetch(call.out_y, out_row + i)
            x = vec.load(call.x, x_row + i, width - i)
            if call.branch is not None:
                update = vec.load(call.branch, branch_row + i, width - i)
                if call.gate is None:
                    x = x + update
                else:
                    x = vec.fma(update, vec.load(call.gate, gate_row + i, width - i), x)
                x = vec.store(call.out_x, out_row + i, width - i, x)  # as the two ops would see it if called apart
            sums, squares = sums + x, vec.fma(x, x, squares)
        if call.out_y is None:
            continue

        source, source_row = vec.either(call.out_x, call.x), x_row if call.branch is None else out_row
        mean = vec.spread(vec.total(sums) / width if call.centred else 0)
        level = vec.lane(mean * mean, 0)
        variance = vec.total(squares) / width - level
        if call.centred and not level < variance < inf:  # the difference has lost more than a bit
            sums, squares = vec.spread(0), vec.spread(0)
            for i in range(0, width, LANES):
                x = vec.load_or(source, source_row + i, width - i, mean) - mean
                sums, squares = sums + x, vec.fma(x, x, squares)
            drift = vec.total(sums) / width  # of the first sum, which a flat row's small variance would magnify
            mean, variance = mean + vec.spread(drift), max(vec.total(squares) / width - drift * drift, 0.0)
        inverse_deviation = vec.rsqrt(variance + call.eps)

        scale_row, shift_row = _table_row(call.scale_layout, sample, key), _table_row(call.shift_layout, sample, key)
        for i in range(0, width, LANES):
            # The next row arrives while this one is written, and the other way round, so that memory is never idle.
            vec.prefetch(call.x, x_row + call.x_strides[1] + i)
            vec.prefetch(call.branch, branch_row + call.branch_strides[1] + i)
            y = vec.load(source, source_row + i, width - i)
            y = (y - mean if call.centred else y) * inverse_deviation
            if call.weight is not None:
                y = y * vec.load(call.weight, i, width - i)
            if call.bias is not None:
                y = y + vec.load(call.bias, i, width - i)
            if call.scale is not None:
                y = vec.fma(y, vec.load(call.scale, scale_row + i, width - i), y)
            if call.shift is not None:
                y = y + vec.load(call.shift, shift_row + i, width - i)
            vec.store(call.out_y, out_row + i, width - i, y)


def plan_adaln(call: AdaLNCall) -> Plan:
    x, dtype = call.x, call.x.dtype if call.quantize is None else torch.float32
    new_x, new_y = None if call.branch is None else fresh(x), None if call.norm is None else fresh(x, dtype=dtype)
    layouts = named_strides(2, x=x, branch=call.branch) | call.layouts("gate", "scale", "shift")
    layouts |= call.kernel_arguments()
    kernel = plan_rows(adaln_rows, call, {"out_x": new_x, "out_y": new_y}, **layouts, centred=call.norm == "layer")
    return then_quantizing(kernel, call)
