"""Where a ring keeps its frames.

Keys and values are [streams, kv_heads, slots · frame_tokens, head_dim]. Frame g < sink has slot g. After those,
every frame that is a multiple of the dilation takes the next of `cycle` slots, round and round. A ring of 8 bits
holds bytes there, and a scale for each such row beside them. Its keys are held less their head's *offset*.

Beside its clock each stream has three marks, all 0 until it is rewound or its sinks are replaced. The floor is the
oldest frame past the sinks that a rewind left it; then come the clocks from which the floor and the sinks have held.
"""

import triton
import triton.language as tl

from kinetrope.kernels.ring.call import Slots


@triton.jit
def find_stream(stream_ids: tl.tensor, sample: tl.tensor, streams: tl.tensor) -> tl.tuple:
    """A batch row's stream, and whether it has one. Any id out of range counts as padding."""
    stream = sample.to(tl.int64)
    if stream_ids is not None:
        stream = tl.load(stream_ids + sample).to(tl.int64)
    exists = (stream >= 0) & (stream < streams)
    return tl.where(exists, stream, 0), exists


@triton.jit
def turns_before(frame: tl.tensor, ring: Slots) -> tl.tensor:
    """How many frames before this one have entered the cycle. Never negative, so `%` agrees on CPU and GPU."""
    return tl.cdiv(tl.maximum(frame, ring.sink), ring.dilation) - (ring.sink + ring.dilation - 1) // ring.dilation


@triton.jit
def head_start(stream: tl.tensor, head: tl.tensor, ring: Slots, KV_HEADS: tl.constexpr) -> tl.tensor:
    """The storage row at which a stream's head begins."""
    return (stream * KV_HEADS + head) * (ring.sink + ring.cycle) * ring.frame_tokens


@triton.jit
def visible_rows(now: tl.tensor, oldest_frame: tl.tensor, ring: Slots) -> tl.tuple:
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
def is_lost(at: tl.tensor, lookback: tl.tensor, clock: tl.tensor, marks: tl.tensor, ring: Slots) -> tl.tensor:
    """Whether a stream no longer holds all that a call at the clock `at` saw."""
    floor, floor_since, sinks_since = tl.load(marks), tl.load(marks + 1), tl.load(marks + 2)
    needed = turns_before(tl.maximum(at - lookback, tl.where(at >= floor_since, floor, 0)), ring)
    held = tl.maximum(turns_before(floor, ring), turns_before(clock, ring) - ring.cycle)
    evicted = needed < tl.minimum(held, turns_before(at, ring))
    return (at < 0) | (at > clock) | evicted | ((at > 0) & (at < sinks_since))
