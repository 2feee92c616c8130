"""RMS norm and rotation, of q and then of k."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from kinetrope.kernels.rope.call import RopeCall
from kinetrope.runtime import Plan, Runner, strides_of
from kinetrope.runtime.cpu import vectors as vec
from kinetrope.runtime.cpu.launch import fresh, prepare
from kinetrope.runtime.cpu.vectors import LANES


def rope_tokens(first: int, end: int, call: Any) -> None:
    x, out, heads, head_dim, pairs = call.x, call.out, call.heads, call.head_dim, call.pairs
    count = vec.clamp(pairs, 0, LANES)

    def sum_squares(start: int) -> Any:
        sums = vec.spread(0)
        for i in range(0, head_dim, LANES):
            values = vec.load(x, start + i, head_dim - i)
            sums = vec.fma(values, values, sums)
        return sums

    def rotate_head(start: int, out_start: int, weight_start: int, cos_row: int, sin_row: int, factor: Any) -> None:
        def normalised(channel: int, count: int) -> Any:
            vec.prefetch(x, start + call.strides[1] + channel)  # the next token
            vec.prefetch(out, out_start + heads * head_dim + channel)
            values = vec.load(x, start + channel, count) * factor
            return values if call.weight is None else values * vec.load(call.weight, weight_start + channel, count)

        for step in range(0, pairs, LANES):
            i = vec.clamp(step, 0, pairs - count)  # the last vector overlaps the one before: a part is far slower
            cos, sin = vec.load(call.cos, cos_row + i, count), vec.load(call.sin, sin_row + i, count)
            # Where the two vectors of channels begin, and how many each holds.
            low, high = (2 * i, 2 * i + LANES) if call.interleaved else (i, pairs + i)
            lows, highs = (2 * count, 2 * count - LANES) if call.interleaved else (count, count)
            a, b = normalised(low, lows), normalised(high, highs)
            if call.interleaved:
                a, b = vec.unzip(a, b, 0), vec.unzip(a, b, 1)
            a, b = vec.fma(a, cos, b * (0 - sin)), vec.fma(a, sin, b * cos)
            if call.interleaved:
                a, b = vec.interleave(a, b, 0), vec.interleave(a, b, 1)
            vec.store(out, out_start + low, lows, a)
            vec.store(out, out_start + high, highs, b)
        for i in range(2 * pairs, head_dim, LANES):
            vec.store(out, out_start + i, head_dim - i, normalised(i, head_dim - i))

    for row in range(first, end):
        sample, token = row // call.length, row % call.length
        first_head = sample * call.strides[0] + token * call.strides[1]
        cos_row = sample * call.cos_strides[0] + token * call.cos_strides[1]
        sin_row = sample * call.sin_strides[0] + token * call.sin_strides[1]
        factor = vec.spread(1)
        if call.mean_square is not None:
            factor = vec.spread(vec.rsqrt(vec.lane(vec.load(call.mean_square, row, 1), 0) + call.eps))
        elif call.token_norm:
            sums = vec.spread(0)
            for head in range(heads):
                sums = sums + sum_squares(first_head + head * call.strides[2])
            factor = vec.spread(vec.rsqrt(vec.total(sums) / (heads * head_dim) + call.eps))
        for head in range(heads):
            start = first_head + head * call.strides[2]
            if call.head_norm:
                factor = vec.spread(vec.rsqrt(vec.total(sum_squares(start)) / head_dim + call.eps))
            weight_start = head * head_dim if call.token_norm else 0
            own_cos, own_sin = cos_row + head * call.cos_strides[2], sin_row + head * call.sin_strides[2]
            rotate_head(start, (row * heads + head) * head_dim, weight_start, own_cos, own_sin, factor)


def mix_values(first: int, end: int, call: Any) -> None:
    share, head_dim = vec.lane(vec.load(call.share, 0, 1), 0), call.head_dim
    for row in range(first, end):
        sample, token = row // call.length, row % call.length
        for head in range(call.heads):
            own = sample * call.strides[0] + token * call.strides[1] + head * call.strides[2]
            other = sample * call.first_strides[0] + token * call.first_strides[1] + head * call.first_strides[2]
            for i in range(0, head_dim, LANES):
                v = vec.load(call.v, own + i, head_dim - i)
                mixed = vec.fma(vec.load(call.first_v, other + i, head_dim - i) - v, share, v)
                vec.store(call.out, (row * call.heads + head) * head_dim + i, head_dim - i, mixed)


def _table_strides(table: Tensor) -> tuple[int, ...]:
    return strides_of(table, 3) if table.dim() == 4 else (*strides_of(table, 2), 0)


def _prepare_tokens(function: Callable[..., None], names: tuple[str, ...], x: Tensor, **sizes: Any) -> Runner:
    sizes |= {"length": x.shape[-3], "heads": x.shape[-2], "head_dim": x.shape[-1], "strides": strides_of(x, 3)}
    return prepare(function, names, x, x.shape[:-2].numel(), **sizes)


def plan_rope(call: RopeCall) -> Plan:
    prepare_side = partial(
        _prepare_tokens,
        rope_tokens,
        ("x", "weight", "mean_square", "cos", "sin", "out"),
        pairs=call.cos.shape[-1],
        cos_strides=_table_strides(call.cos),
        sin_strides=_table_strides(call.sin),
        eps=float(call.eps),
        interleaved=call.interleaved,
        head_norm=call.norm == "head",
        token_norm=call.norm == "token",
    )
    rotate_q, new_q, v = prepare_side(call.q), fresh(call.q), call.v
    if call.k is not None:
        rotate_k, new_k = prepare_side(call.k), fresh(call.k)
    if v is not None:
        new_v, first_strides = fresh(v), strides_of(call.first_v, 3)
        mix = _prepare_tokens(mix_values, ("v", "first_v", "share", "out"), v, first_strides=first_strides)

    def run(call: RopeCall) -> list[Tensor]:
        outputs = [new_q()]
        rotate_q(call.q, call.q_weight, call.q_mean_square, call.cos, call.sin, outputs[0])
        if call.k is not None:
            outputs.append(new_k())
            rotate_k(call.k, call.k_weight, call.k_mean_square, call.cos, call.sin, outputs[1])
        if call.v is not None:
            outputs.append(new_v())
            mix(call.v, call.first_v, call.share, outputs[2])
        return outputs

    return run
