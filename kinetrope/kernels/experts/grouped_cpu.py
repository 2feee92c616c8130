"""A grouped product for groups of few rows, whose time goes in reading the weights. Those are widened in registers,
where torch would first write a matrix of 8 bits out in float32."""

from typing import Any

from torch import Tensor

from kinetrope.kernels.experts.call import GroupedCall
from kinetrope.runtime.cpu.launch import fresh, prepare
from kinetrope.runtime.cpu.vectors import LANES, clamp, fma, helper, load, load_index, prefetch, spread, store, total
from kinetrope.runtime.launch import Plan, named_strides

_AHEAD = 1024  # elements


@helper
def _four_sums(x: Any, row: int, last: int, weight: Any, start: int, width: int) -> tuple[float, ...]:
    """One output of four rows, which share the widening of its weights. Rows past `last` repeat it."""
    second, third, fourth = clamp(row + 1, 0, last), clamp(row + 2, 0, last), clamp(row + 3, 0, last)
    a, b, c, d = spread(0), spread(0), spread(0), spread(0)
    for i in range(0, width, LANES):
        prefetch(weight, start + i + _AHEAD)
        w = load(weight, start + i, width - i)
        a, b = fma(load(x, row * width + i, width - i), w, a), fma(load(x, second * width + i, width - i), w, b)
        c, d = fma(load(x, third * width + i, width - i), w, c), fma(load(x, fourth * width + i, width - i), w, d)
    return total(a), total(b), total(c), total(d)


def grouped_outputs(first: int, end: int, call: Any) -> None:
    """A thread takes some outputs of every group, since most groups may be empty."""
    begin = 0
    for group in range(call.groups):
        stop = clamp(load_index(call.ends, group), begin, call.tokens)  # nobody has checked it in a compiled graph
        for row in range(begin, stop, 4):
            for output in range(first, end):
                start = group * call.weight_strides[0] + output * call.weight_strides[1]
                scale = spread(1)
                if call.scales is not None:
                    scale = load(call.scales, group * call.scale_strides[0] + output * call.scale_strides[1], 1)
                sums = _four_sums(call.x, row, stop - 1, call.weight, start, call.width)
                for i in range(clamp(stop - row, 0, 4)):
                    store(call.out, (row + i) * call.outputs + output, 1, scale * sums[i])
        begin = stop
    for row in range(begin, call.tokens):
        for output in range(first, end, LANES):
            store(call.out, row * call.outputs + output, end - output, 0)


def plan_grouped_linear(call: GroupedCall) -> Plan:
    rows, (groups, outputs, width) = len(call.x), call.weight.shape
    launch = prepare(
        grouped_outputs,
        ("x", "weight", "scales", "ends", "out"),
        call.weight[: min(rows, groups)],
        outputs,
        tokens=rows,
        groups=groups,
        outputs=outputs,
        width=width,
        **named_strides(2, weight=call.weight, scale=call.weight_scales),
    )
    new_output = fresh(call.x, (rows, outputs), dtype=call.dtype)

    def run(call: GroupedCall) -> list[Tensor]:
        x, out = call.x.float() if call.x_scales is None else call.x.float() * call.x_scales, new_output()
        launch(x.contiguous(), call.weight, call.weight_scales, call.ends, out)
        return [out]

    return run
