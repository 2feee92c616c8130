"""One token's attention over a ring, as in decoding. Slicing the ring for torch's kernel takes longer than this does.

Keys come in chunks that stay in the cache while each query head of their group takes its turn.
"""

from math import e, inf, log2
from typing import Any

from kinetrope.kernels.attention.call import MOST_DECODED_HEADS, RingCall
from kinetrope.kernels.ring.call import Slots
from kinetrope.runtime import Plan, named_strides
from kinetrope.runtime.cpu import vectors as vec
from kinetrope.runtime.cpu.launch import fresh, prepare
from kinetrope.runtime.cpu.vectors import LANES, load, load_one, store

_CHUNK, _LOG2_E = 128, log2(e)
# A head's state is its query, its weighted values, its highest score and the sum of its weights.
_WEIGHTED, _HIGHEST, _TOTAL, _STATE = 256, 512, 513, 528
_STATES = _STATE * MOST_DECODED_HEADS


@vec.helper
def _fold(states: Any, heads: int, width: int, k: Any, v: Any, places: tuple[int, ...], count: int) -> None:
    """Take `count` keys into each head's state. `places` are the first key's offset and stride, and the value's."""
    k_start, k_stride, v_start, v_stride = places
    weights = vec.scratch(_CHUNK)
    for first in range(0, count, _CHUNK):
        keys = vec.clamp(count - first, 0, _CHUNK)
        for state in range(0, heads * _STATE, _STATE):
            for key in range(keys):
                k_row, sums = k_start + (first + key) * k_stride, vec.spread(0)
                for i in range(0, width, LANES):
                    vec.prefetch(v, v_start + (first + key) * v_stride + i)
                    sums = vec.fma(load(states, state + i, LANES), load(k, k_row + i, width - i), sums)
                store(weights, key, 1, vec.total(sums))

            earlier = load_one(states, state + _HIGHEST)
            maxima = vec.spread(earlier)
            for i in range(0, keys, LANES):
                maxima = vec.larger(vec.load_or(weights, i, keys - i, -inf), maxima)
            highest = vec.lane(store(states, state + _HIGHEST, 1, vec.largest(maxima)), 0)
            base, sums = vec.spread(0 if highest == -inf else highest), vec.spread(0)
            for i in range(0, keys, LANES):
                scores = vec.load_or(weights, i, keys - i, -inf)
                sums = sums + store(weights, i, LANES, vec.exp2((scores - base) * _LOG2_E))
            decay = vec.exp2((earlier - base) * _LOG2_E)
            store(states, state + _TOTAL, 1, vec.fma(decay, load_one(states, state + _TOTAL), vec.total(sums)))

            for i in range(0, width, LANES):
                v_row = v_start + first * v_stride + i
                even, odd = load(states, state + _WEIGHTED + i, LANES) * decay, vec.spread(0)  # two chains of FMAs
                for key in range(0, keys, 2):
                    even = vec.fma(load_one(weights, key), load(v, v_row + key * v_stride, width - i), even)
                    if key + 1 < keys:
                        odd = vec.fma(load_one(weights, key + 1), load(v, v_row + (key + 1) * v_stride, width - i), odd)
                store(states, state + _WEIGHTED + i, LANES, even + odd)


@vec.helper
def _turns_before(frame: int, call: Any) -> int:
    return (vec.clamp(frame, call.sink, 2**62) + call.dilation - 1) // call.dilation - call.first_turn


def decode_heads(first: int, end: int, call: Any) -> None:
    """Its rows are the key heads of each sample. `visible_rows` in `ring/slots.py` finds the same runs."""
    states, group, width, tokens = vec.scratch(_STATES), call.group, call.width, call.frame_tokens
    for row in range(first, end):
        sample, kv_head = row // call.kv_heads, row % call.kv_heads
        for head in range(group):
            q_row = sample * call.q_strides[0] + (kv_head * group + head) * call.q_strides[2]
            for i in range(0, width, LANES):
                store(states, head * _STATE + i, LANES, load(call.q, q_row + i, width - i) * call.scale)
                store(states, head * _STATE + _WEIGHTED + i, LANES, 0)
            store(states, head * _STATE + _HIGHEST, 1, -inf)
            store(states, head * _STATE + _TOTAL, 1, 0)

        stream = sample if call.stream_ids is None else vec.load_index(call.stream_ids, sample)
        if 0 <= stream < call.streams:
            now = vec.clamp(vec.load_index(call.clock, stream), 0, 2**62)
            oldest = _turns_before(vec.clamp(now - call.lookback, vec.load_index(call.marks, 3 * stream), now), call)
            count, start = _turns_before(now, call) - oldest, oldest % call.cycle
            high = vec.clamp(count, 0, call.cycle - start)
            for slot, frames in ((0, vec.clamp(now, 0, call.sink) + count - high), (call.sink + start, high)):
                place = ((stream * call.kv_heads + kv_head) * (call.sink + call.cycle) + slot) * tokens * width
                places = place, width, place, width
                _fold(states, group, width, call.ring_k, call.ring_v, places, frames * tokens)
        k_start = sample * call.k_strides[0] + kv_head * call.k_strides[2]
        v_start = sample * call.v_strides[0] + kv_head * call.v_strides[2]
        _fold(states, group, width, call.k, call.v, (k_start, call.k_strides[1], v_start, call.v_strides[1]), call.own)

        for head in range(group):
            weight = load_one(states, head * _STATE + _TOTAL)
            for i in range(0, width, LANES):
                weighted = load(states, head * _STATE + _WEIGHTED + i, LANES)
                store(call.out, (row * group + head) * width + i, width - i, weighted / (1 if weight == 0 else weight))


def plan_decode(call: RingCall) -> Plan:
    q, (_, kv_heads, _, width) = call.q, call.ring_k.shape
    launch = prepare(
        decode_heads,
        ("q", "k", "v", "ring_k", "ring_v", "clock", "marks", "stream_ids", "out"),
        call.ring_k[:1].expand(len(q), -1, -1, -1),
        len(q) * kv_heads,
        **named_strides(3, q=q, k=call.k, v=call.v),
        **Slots.of(call)._asdict(),
        lookback=call.lookback,
        scale=width**-0.5 if call.scale is None else float(call.scale),
        kv_heads=kv_heads,
        group=q.shape[2] // kv_heads,
        width=width,
        own=call.k.shape[1],
        first_turn=-(-call.sink_frames // call.dilation),
    )
    new_output = fresh(q)

    def run(call: RingCall) -> list[Any]:
        out = new_output()
        launch(call.q, call.k, call.v, call.ring_k, call.ring_v, call.clock, call.marks, call.stream_ids, out)
        return [out]

    return run
