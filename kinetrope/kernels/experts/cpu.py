"""Choosing each token's experts, and a grouped product for groups of few rows."""

from math import inf, nan
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope._tensors import without_autocast
from kinetrope.kernels.experts.call import MOST_EXPERTS, GroupedCall, RouterCall
from kinetrope.runtime import Plan, named_strides
from kinetrope.runtime.cpu import vectors as vec
from kinetrope.runtime.cpu.launch import fresh, prepare
from kinetrope.runtime.cpu.vectors import LANES, fma, load, load_one, store

_SCRATCH = 3 * MOST_EXPERTS
_AHEAD = 1024  # elements


@vec.helper
def _keep_best(merits: Any, start: int, places: int, count: int, top: int) -> None:
    """Leave the `count` highest of these merits, and make the others NaN. Ties go to the lower place.

    The highest so far are kept in order from `top` on, and few merits are high enough to enter them.
    """
    for rank in range(count):
        store(merits, top + rank, 1, -inf)
    least = load_one(merits, top)
    for place in range(start, start + places):
        merit = load_one(merits, place)
        if merit > least:
            carried = merit
            for rank in range(top, top + count):
                held = load_one(merits, rank)
                least, carried = (carried, held) if carried > held else (held, carried)
                store(merits, rank, 1, least)
    ties = 0
    for rank in range(count):
        ties += load_one(merits, top + rank) == least
    for place in range(start, start + places):
        merit = load_one(merits, place)
        ties -= merit == least
        store(merits, place, 1, merit if merit > least or (merit == least and ties >= 0) else nan)


def route_tokens(first: int, end: int, call: Any) -> None:
    experts, size, merits = call.experts, call.experts // call.groups, vec.scratch(_SCRATCH)
    groups, top = experts, 2 * experts  # where the groups' merits follow the experts', and `_keep_best`'s those
    for token in range(first, end):
        for group in range(call.groups):
            best, second = -inf, -inf
            for expert in range(group * size, (group + 1) * size):
                merit = load_one(call.scores, token * experts + expert)
                if call.bias is not None:
                    merit += load_one(call.bias, expert)
                merit = merit if merit == merit else inf  # or a token would have too few experts
                if merit > second:
                    best, second = (merit, best) if merit > best else (best, merit)
                store(merits, expert, 1, merit)
            store(merits, groups + group, 1, best + second if best + second == best + second else inf)
        _keep_best(merits, groups, call.groups, call.kept_groups, top)
        for group in range(call.groups):
            if not load_one(merits, groups + group) >= -inf:
                for expert in range(group * size, (group + 1) * size):
                    store(merits, expert, 1, nan)
        _keep_best(merits, 0, experts, call.count, top)

        taken, total = token * call.count, 0.0
        for expert in range(experts):
            if load_one(merits, expert) >= -inf:
                vec.store_index(call.out_chosen, taken, expert)
                total += vec.lane(store(call.out_shares, taken, 1, load_one(call.scores, token * experts + expert)), 0)
                taken += 1
        factor = call.scale / (total + 1e-20) if call.normalise else call.scale
        for place in range(token * call.count, taken):
            store(call.out_shares, place, 1, load_one(call.out_shares, place) * factor)


def plan_route(call: RouterCall) -> Plan:
    """torch's product gives the scores, and would be outlasted by a dozen small calls."""
    x, experts = call.x, len(call.weight)
    options = {name: getattr(call, name) for name in ("groups", "kept_groups", "count", "normalise")}
    names = "scores", "bias", "out_chosen", "out_shares"
    launch = prepare(route_tokens, names, x, len(x), experts=experts, scale=float(call.scale), **options)
    new_chosen, new_shares = (fresh(x, (len(x), call.count), dtype=dtype) for dtype in (torch.int64, torch.float32))

    def run(call: RouterCall) -> list[Tensor]:
        with without_autocast(call.x):
            scores = F.linear(call.x.float(), call.weight.float()).sigmoid_()
        chosen, shares = new_chosen(), new_shares()
        launch(scores, call.bias, chosen, shares)
        return [chosen, shares]

    return run


@vec.helper
def _four_sums(x: Any, row: int, last: int, weight: Any, start: int, width: int) -> tuple[float, ...]:
    """One output of four rows, which share the widening of its weights. Rows past `last` repeat it."""
    second, third, fourth = vec.clamp(row + 1, 0, last), vec.clamp(row + 2, 0, last), vec.clamp(row + 3, 0, last)
    a, b, c, d = vec.spread(0), vec.spread(0), vec.spread(0), vec.spread(0)
    for i in range(0, width, LANES):
        vec.prefetch(weight, start + i + _AHEAD)
        w = load(weight, start + i, width - i)
        a, b = fma(load(x, row * width + i, width - i), w, a), fma(load(x, second * width + i, width - i), w, b)
        c, d = fma(load(x, third * width + i, width - i), w, c), fma(load(x, fourth * width + i, width - i), w, d)
    return vec.total(a), vec.total(b), vec.total(c), vec.total(d)


def grouped_outputs(first: int, end: int, call: Any) -> None:
    """A thread takes some outputs of every group, since most groups may be empty."""
    begin = 0
    for group in range(call.groups):
        stop = vec.clamp(vec.load_index(call.ends, group), begin, call.tokens)  # unchecked in a compiled graph
        for row in range(begin, stop, 4):
            for output in range(first, end):
                start = group * call.weight_strides[0] + output * call.weight_strides[1]
                scale = vec.spread(1)
                if call.scales is not None:
                    scale = load(call.scales, group * call.scale_strides[0] + output * call.scale_strides[1], 1)
                sums = _four_sums(call.x, row, stop - 1, call.weight, start, call.width)
                for i in range(vec.clamp(stop - row, 0, 4)):
                    store(call.out, (row + i) * call.outputs + output, 1, scale * sums[i])
        begin = stop
    for row in range(begin, call.tokens):
        for output in range(first, end, LANES):
            store(call.out, row * call.outputs + output, end - output, 0)


def plan_grouped_linear(call: GroupedCall) -> Plan:
    """Its time goes in reading the weights. Those are widened in registers, where torch would first write a matrix of
    8 bits out in float32."""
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
