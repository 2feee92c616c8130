"""Where a ring keeps its frames, and appending to it.

Keys and values are [streams, kv_heads, slots · frame_tokens, head_dim]. Frame g < sink has slot g. After those,
every frame that is a multiple of the dilation takes the next of `cycle` slots, round and round. A ring of 8 bits
holds bytes there, and a scale for each such row beside them.

Beside its clock each stream has three marks, all 0 until it is rewound or its sinks are replaced. The floor is the
oldest frame past the sinks that a rewind left it; then come the clocks from which the floor and the sinks have held.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.eight_bits import rounding, store_quantized
from kinetrope.kernels.rows import alignment, cast_pieces, head_offsets, load_pieces, store_pieces, whole
from kinetrope.kernels.runtime.calls import AppendCall, strides_of
from kinetrope.kernels.runtime.launch import Plan, current_target, prepare
from kinetrope.kernels.runtime.tiles import ceil_div, fit, power_of_2_above
from kinetrope.kernels.runtime.tuning import row_tile


class Geometry(NamedTuple):
    streams: int
    frame_tokens: int
    sink: int
    dilation: int
    cycle: int

    @classmethod
    def of(cls, call: Any) -> "Geometry":
        slots = call.ring_k.shape[2] // call.frame_tokens
        return cls(len(call.ring_k), call.frame_tokens, call.sink, call.dilation, slots - call.sink)


@triton.jit
def find_stream(stream_ids: tl.tensor, sample: tl.tensor, streams: tl.tensor) -> tl.tuple:
    """A batch row's stream, and whether it has one. Any id out of range counts as padding."""
    stream = sample.to(tl.int64)
    if stream_ids is not None:
        stream = tl.load(stream_ids + sample).to(tl.int64)
    exists = (stream >= 0) & (stream < streams)
    return tl.where(exists, stream, 0), exists


@triton.jit
def turns_before(frame: tl.tensor, ring: tl.tuple) -> tl.tensor:
    """How many frames before this one have entered the cycle. Never negative, so `%` agrees on CPU and GPU."""
    return tl.cdiv(tl.maximum(frame, ring.sink), ring.dilation) - (ring.sink + ring.dilation - 1) // ring.dilation


@triton.jit
def head_start(stream: tl.tensor, head: tl.tensor, ring: tl.tuple, KV_HEADS: tl.constexpr) -> tl.tensor:
    """The storage row at which a stream's head begins."""
    return (stream * KV_HEADS + head) * (ring.sink + ring.cycle) * ring.frame_tokens


@triton.jit
def visible_rows(now: tl.tensor, oldest_frame: tl.tensor, ring: tl.tuple) -> tl.tuple:
    """The rows of the sinks and of frames `oldest_frame` to `now`: the first `low`, and `high` from `high_start` on.

    Attention ignores the order of keys, and the part of the cycle that has wrapped lies right after the sinks. So
    two runs of rows cover every case, and no tile needs a modulo.
    """
    oldest = turns_before(tl.minimum(oldest_frame, now), ring)
    count = turns_before(now, ring) - oldest
    start = oldest % ring.cycle
    high = tl.minimum(count, ring.cycle - start)
    low = tl.minimum(now, ring.sink) + count - high
    return low * ring.frame_tokens, (ring.sink + start) * ring.frame_tokens, high * ring.frame_tokens


@triton.jit
def is_lost(at: tl.tensor, lookback: tl.tensor, clock: tl.tensor, marks: tl.tensor, ring: tl.tuple) -> tl.tensor:
    """Whether a stream no longer holds all that a call at the clock `at` saw."""
    floor, floor_since, sinks_since = tl.load(marks), tl.load(marks + 1), tl.load(marks + 2)
    needed = turns_before(tl.maximum(at - lookback, tl.where(at >= floor_since, floor, 0)), ring)
    held = tl.maximum(turns_before(floor, ring), turns_before(clock, ring) - ring.cycle)
    evicted = needed < tl.minimum(held, turns_before(at, ring))
    return (at < 0) | (at > clock) | evicted | ((at > 0) & (at < sinks_since))


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["stream_ids"])
def ring_append_kernel(
    k: tl.tensor,
    v: tl.tensor,
    ring_k: tl.tensor,
    ring_v: tl.tensor,
    clock: tl.tensor,
    stream_ids: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    ring: tl.tuple,
    length: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    ROUNDING: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length.to(tl.int64) * KV_HEADS, ROWS)
    sample = tl.program_id(0) // tiles
    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    token = row // KV_HEADS
    head = row % KV_HEADS
    stream, exists = find_stream(stream_ids, sample, ring.streams)
    now = tl.maximum(tl.load(clock + stream), 0)

    frame = now + token // ring.frame_tokens
    turn = turns_before(frame, ring)
    # A frame that a later one of this call would evict is skipped, or the two would race for the slot.
    lasts = turn >= turns_before(now + length // ring.frame_tokens, ring) - ring.cycle
    kept = exists & (token < length) & ((frame < ring.sink) | ((frame % ring.dilation == 0) & lasts))
    slot = tl.where(frame < ring.sink, frame, ring.sink + turn % ring.cycle)
    place = head_start(stream, head, ring, KV_HEADS) + slot * ring.frame_tokens + token % ring.frame_tokens

    keys = load_pieces(k + head_offsets(k_strides, sample, token, head, ALIGN), kept, PIECES)
    values = load_pieces(v + head_offsets(v_strides, sample, token, head, ALIGN), kept, PIECES)
    if ROUNDING is None:
        store_pieces(ring_k + place * HEAD_DIM, keys, kept, PIECES)
        store_pieces(ring_v + place * HEAD_DIM, values, kept, PIECES)
    else:
        keys, values = cast_pieces(keys, tl.float32), cast_pieces(values, tl.float32)
        store_quantized(ring_k + place * HEAD_DIM, key_scales + place, keys, kept, PIECES, ROUNDING)
        store_quantized(ring_v + place * HEAD_DIM, value_scales + place, values, kept, PIECES, ROUNDING)


@triton.jit(do_not_specialize=["samples", "streams", "frames"], do_not_specialize_on_alignment=["stream_ids"])
def ring_advance_kernel(
    clock: tl.tensor,
    stream_ids: tl.tensor,
    samples: tl.tensor,
    streams: tl.tensor,
    frames: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A launch of its own, since every program of the append reads the clock."""
    sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    stream, exists = find_stream(stream_ids, tl.minimum(sample, samples - 1), streams)
    exists &= sample < samples
    tl.store(clock + stream, tl.load(clock + stream, mask=exists, other=0) + frames, mask=exists)


def plan_append(call: AppendCall) -> Plan:
    k, v = call.k, call.v
    target = current_target(k.device)
    samples, length, kv_heads, head_dim = k.shape
    tile = row_tile("ring_append", target, k.dtype, str(head_dim))
    rows = fit(max(tile.elements(target) // power_of_2_above(head_dim), 1), length * kv_heads, target)
    k_strides, v_strides = strides_of(k, 3), strides_of(v, 3)
    append = prepare(
        ring_append_kernel,
        k.device,
        samples * ceil_div(length * kv_heads, rows),
        tile.warps,
        k_strides=k_strides,
        v_strides=v_strides,
        ring=Geometry.of(call),
        length=length,
        KV_HEADS=kv_heads,
        HEAD_DIM=head_dim,
        PIECES=whole(head_dim),
        ROWS=rows,
        ROUNDING=rounding(call.storage, target),
        ALIGN=alignment(*k_strides, *v_strides),
    )
    advance = prepare(
        ring_advance_kernel,
        k.device,
        ceil_div(samples, 64) * call.advance,
        warps=1,
        samples=samples,
        streams=len(call.clock),
        frames=length // call.frame_tokens,
        BLOCK=64,
    )

    def run(call: AppendCall) -> list[Tensor]:
        append(
            call.k, call.v, call.ring_k, call.ring_v, call.clock, call.stream_ids, call.key_scales, call.value_scales
        )
        advance(call.clock, call.stream_ids)
        # So that a backward that would read the old past raises.
        torch.autograd.graph.increment_version((call.ring_k, call.ring_v, call.clock))
        return []

    return run
