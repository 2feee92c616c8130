"""Which queries a program takes, which keys they see, and the walk over those, forward or backward.

Keys come in runs: a ring's two, and then the call's own, which a sliding window cuts in three. Tiles between runs,
which no query sees, are never visited.

The Hopper kernel finds its queries and its past here too. Gluon has no `tl.zeros`, so scalars are made with `tl.cast`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels.attention.call import AttentionCall, PackedCall, RingCall
from kinetrope.kernels.attention.eight_bits import QuantizedRun, attend_8bit
from kinetrope.kernels.attention.loop import KeyRun, Query, attend
from kinetrope.kernels.ring.call import Slots
from kinetrope.kernels.ring.slots import find_stream, head_start, is_lost, visible_rows
from kinetrope.kernels.rows import aligned, cast_pieces, clamp, head_offsets, load_pieces, scale_pieces

# Every attention kernel's options. Triton specialises on all that is in a tuple, so these arguments come one by one.
_LENGTHS = ["samples", "q_tokens", "k_tokens", "lookback", "causal_block", "mask_stride"]
UNSPECIALISED: dict[str, Any] = {
    "do_not_specialize": [*_LENGTHS, "tiles", "whole", "others", "splits", "blocks"],
    "do_not_specialize_on_alignment": ["key_mask", "cu_seqlens_q", "cu_seqlens_k", "stream_ids", "at"],
}


class Sequence(NamedTuple):
    """The sample or span, and the key head, that a program works on."""

    sample: tl.tensor
    kv_head: tl.tensor
    first_query: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor
    keys: tl.tensor


class Window(NamedTuple):
    """Up to the end of its causal block a query sees `recent` keys and the sinks, and after it `lookahead` more."""

    recent: int
    sink: int
    lookahead: int


class Inputs(NamedTuple):
    """These tensors of a call. A kernel's `strides` has the same names."""

    q: tl.tensor
    k: tl.tensor
    v: tl.tensor
    sink_q: tl.tensor  # or None


class Storage(NamedTuple):
    """A ring's tensors."""

    ring_k: tl.tensor
    ring_v: tl.tensor
    key_scales: tl.tensor  # or None, as are the next two
    value_scales: tl.tensor
    key_offsets: tl.tensor
    clock: tl.tensor
    marks: tl.tensor


class Own(NamedTuple):
    """A call's own keys and values, and what hides some of them."""

    inputs: Inputs
    strides: tl.tuple
    sequence: Sequence
    causal_block: tl.tensor
    window: Window  # or None
    key_mask: tl.tensor  # or None
    mask_stride: tl.tensor


class Ring(NamedTuple):
    storage: Storage
    slots: Slots
    stream_ids: tl.tensor
    at: tl.tensor
    lookback: tl.tensor


class Past(NamedTuple):
    """The rows of one head of one stream that are seen: the first `low`, and `high` from `high_start` on."""

    k: tl.tensor
    v: tl.tensor
    k_scales: tl.tensor  # unused without 8 bits, but not None, which Triton 3.6 cannot return
    v_scales: tl.tensor
    k_offsets: tl.tensor
    stream: tl.tensor
    apart: tl.tensor  # how many of the first are sinks that have queries of their own
    low: tl.tensor
    high_start: tl.tensor
    high: tl.tensor
    lost: tl.tensor


def kernel_tensors(call: AttentionCall) -> tuple[Any, ...]:
    """What the kernels take first. Triton compiles again for a misaligned tensor in a tuple, so indices come apart."""
    storage = call.packed if isinstance(call, PackedCall) else None
    if isinstance(call, RingCall):
        eight_bits = call.key_scales, call.value_scales, call.key_offsets
        storage = Storage(call.ring_k, call.ring_v, *eight_bits, call.clock, call.marks)
    indices = call.key_mask, call.cu_seqlens, call.cu_seqlens_k, call.stream_ids, call.at
    return Inputs(call.q, call.k, call.v, call.sink_q), storage, *indices


@triton.jit
def find_span(cu_seqlens: tl.tensor, tile: tl.tensor, spans: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The span that a tile belongs to, and its number there.

    Span i begins at tile `rows before it // FORM.queries + i`, which leaves each enough tiles and wastes at most one.
    The tokens after the last span count as one more, which has no keys.
    """
    span, first_tile, last = tl.cast(0, tl.int32), tl.cast(0, tl.int64), spans
    while span < last:
        middle = (span + last + 1) // 2
        middle_tile = tl.maximum(tl.load(cu_seqlens + middle), 0).to(tl.int64) * FORM.group // FORM.queries + middle
        reached = middle_tile <= tile
        span = tl.where(reached, middle, span)
        first_tile = tl.where(reached, middle_tile, first_tile)
        last = tl.where(reached, last, middle - 1)
    return span, tl.maximum(tile - first_tile, 0).to(tl.int32)


@triton.jit
def span_bounds(cu_seqlens: tl.tensor, span: tl.tensor, spans: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """A span's first token and length, clamped, since nobody has checked them on a GPU."""
    first = clamp(tl.load(cu_seqlens + span), tokens)
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens + span + 1, mask=span < spans, other=tokens), first), tokens)
    return first.to(tl.int64), (end - first).to(tl.int32)


@triton.jit
def find_queries(batch: tl.tuple, tile: tl.tensor, head_of_batch: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """A tile's sequence, and its first row there. Rows are a token's grouped heads, token after token."""
    cu_seqlens_q, cu_seqlens_k, samples, q_tokens, k_tokens = batch
    kv_head, sample = head_of_batch % FORM.kv_heads, (head_of_batch // FORM.kv_heads).to(tl.int64)
    first_query, queries, first_key, keys = tl.cast(0, tl.int32), q_tokens, tl.cast(0, tl.int32), k_tokens
    if cu_seqlens_q is not None:
        span, tile = find_span(cu_seqlens_q, tile, samples, FORM)
        first_query, queries = span_bounds(cu_seqlens_q, span, samples, q_tokens)
        first_key, keys = span_bounds(cu_seqlens_k, span, samples, k_tokens)
        keys = tl.where((span < samples) & (tile * FORM.queries // FORM.group < queries), keys, 0)
    return Sequence(sample, kv_head, first_query, queries, first_key, keys), tile * FORM.queries


@triton.jit
def query_rows(sequence: Sequence, row: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Each row's token in its sequence and its head, and whether it exists."""
    token = row // FORM.group
    return token, sequence.kv_head * FORM.group + row % FORM.group, token < sequence.queries


@triton.jit
def output_rows(sequence: Sequence, rows: tl.tuple, q_tokens: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Their numbers in a contiguous tensor of q's shape."""
    return (sequence.sample * q_tokens + sequence.first_query + rows[0]) * (FORM.kv_heads * FORM.group) + rows[1]


@triton.jit
def load_rows(x: tl.tensor, strides: tl.tuple, sequence: Sequence, rows: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """Of q, or of any tensor of its shape."""
    token, head, valid = rows
    x += head_offsets(strides, sequence.sample, (sequence.first_query + token)[:, None], head[:, None], FORM.align)
    return load_pieces(x, valid[:, None], FORM)


@triton.jit
def with_sign(x: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    if FORM.negate:
        x = cast_pieces(scale_pieces(cast_pieces(x, tl.float32), -1.0), x[0].dtype)
    return x


@triton.jit
def find_past(ring: Ring, sequence: Sequence, SINKS_APART: tl.constexpr, FORM: tl.constexpr) -> Past:
    storage, slots = ring.storage, ring.slots
    stream, exists = find_stream(ring.stream_ids, sequence.sample, slots.streams)
    now = tl.where(exists, tl.maximum(tl.load(storage.clock + stream), 0), 0)
    marks, lost = storage.marks + 3 * stream, tl.cast(0, tl.int1)
    if ring.at is not None:
        at = tl.load(ring.at + sequence.sample).to(tl.int64)
        lost = exists & is_lost(at, ring.lookback, now, marks, slots)
        now = clamp(at, now)
    low, high_start, high = visible_rows(now, tl.maximum(now - ring.lookback, tl.load(marks)), slots)
    apart = tl.cast(0, tl.int32)
    if SINKS_APART:
        apart = (tl.minimum(now, slots.sink) * slots.frame_tokens).to(tl.int32)
    row = head_start(stream, sequence.kv_head, slots, FORM.kv_heads)
    k, v, offsets = storage.ring_k + row * FORM.head_dim, storage.ring_v + row * FORM.head_dim, storage.ring_k
    k_scales, v_scales = k, v
    if FORM.past is not None:
        k_scales, v_scales = storage.key_scales + row, storage.value_scales + row
        offsets = storage.key_offsets + (stream * FORM.kv_heads + sequence.kv_head) * FORM.head_dim
    return Past(k, v, k_scales, v_scales, offsets, stream, apart, low.to(tl.int32), high_start, high.to(tl.int32), lost)


@triton.jit
def attend_past(
    state: tl.tuple, q: Query, past: Past, rows: tl.tuple, tiles: tl.tuple, STEP: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Over `rows`, a first one and a count, from the first of `tiles` up to the second."""
    place, count = rows[0].to(tl.int64) * FORM.head_dim, rows[1]
    if FORM.past is None:
        stride, limit = tl.full((), FORM.head_dim, tl.int64), tl.full((FORM.queries,), count, tl.int32)
        run = KeyRun(past.k + place, past.v + place, stride, stride, count, count, limit, None, None)
        return attend(state, q, run, tiles, STEP, FORM)
    else:
        k_scales, v_scales = past.k_scales + rows[0], past.v_scales + rows[0]
        held = QuantizedRun(past.k + place, past.v + place, k_scales, v_scales, past.k_offsets, count, count, None)
        return attend_8bit(state, q, held, tiles, FORM)


@triton.jit
def attend_all(
    state: tl.tuple, q: Query, own: Own, past: Past, split: tl.tuple, STEP: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """Over one split's share of all the keys that a tile sees, but for sinks that are apart."""
    sequence, first_row = own.sequence, q.first_row
    k = own.inputs.k + head_offsets(own.strides.k, sequence.sample, sequence.first_key, sequence.kv_head, FORM.align)
    v = own.inputs.v + head_offsets(own.strides.v, sequence.sample, sequence.first_key, sequence.kv_head, FORM.align)
    k_stride, v_stride = aligned(own.strides.k[1], FORM.align), aligned(own.strides.v[1], FORM.align)
    key_mask = own.key_mask
    if key_mask is not None:
        key_mask += sequence.sample * own.mask_stride
    token = (first_row + tl.arange(0, FORM.queries)) // FORM.group
    first_token, last_token = first_row // FORM.group, (first_row + FORM.queries - 1) // FORM.group

    # Every query of the tile sees up to key `unmasked`, and some query up to `seen`.
    if own.window is not None:
        floor, limit = _window_bounds(token, sequence, own)
        first_floor, unmasked = _window_bounds(first_token, sequence, own)
        last_floor, seen = _window_bounds(tl.minimum(last_token, sequence.queries - 1), sequence, own)
        # The sinks; the window's edge, which only the earlier queries see; and the rest of it.
        sinks = tl.minimum(own.window.sink, seen)
        edge, rest = tl.minimum(first_floor, seen), tl.minimum(last_floor, seen)
        tiles = tl.cdiv(sinks, FORM.keys) + tl.cdiv(rest - edge, FORM.keys) + tl.cdiv(seen - rest, FORM.keys)
        first_tile, end_tile = share(tiles, split)
        for part in range(3):
            start = tl.where(part == 0, 0, tl.where(part == 1, edge, rest))
            length = tl.where(part == 0, sinks, tl.where(part == 1, rest, seen)) - start
            k_run, v_run, lowest = k + start * k_stride, v + start * v_stride, tl.where(part == 0, 0, floor - start)
            open_to_all = tl.where(part == 1, 0, clamp(unmasked - start, length))
            counts = None if key_mask is None else key_mask + start
            run = KeyRun(k_run, v_run, k_stride, v_stride, open_to_all, length, limit - start, lowest, counts)
            state = attend(state, q, run, (first_tile, end_tile), STEP, FORM)
            first_tile -= tl.cdiv(length, FORM.keys)
            end_tile -= tl.cdiv(length, FORM.keys)
    else:
        if FORM.causal:
            limit = _causal_limit(token, sequence, own.causal_block)
            unmasked = _causal_limit(first_token, sequence, own.causal_block)
            seen = _causal_limit(last_token, sequence, own.causal_block)
        else:
            limit = tl.full((FORM.queries,), sequence.keys, tl.int32)
            unmasked, seen = sequence.keys, sequence.keys
        if past is None:
            first_tile, end_tile = share(tl.cdiv(seen, FORM.keys), split)
        else:
            low = past.low - past.apart
            tiles = tl.cdiv(low, FORM.keys) + tl.cdiv(past.high, FORM.keys) + tl.cdiv(seen, FORM.keys)
            first_tile, end_tile = share(tiles, split)
            # Addresses hoisted out of this loop would stay in registers, which the loops within it need.
            for part in tl.range(0, 2, disable_licm=True):
                rows = tl.where(part == 0, past.apart, past.high_start), tl.where(part == 0, low, past.high)
                state = attend_past(state, q, past, rows, (first_tile, end_tile), STEP, FORM)
                first_tile -= tl.cdiv(rows[1], FORM.keys)
                end_tile -= tl.cdiv(rows[1], FORM.keys)
        run = KeyRun(k, v, k_stride, v_stride, unmasked, seen, limit, None, key_mask)
        state = attend(state, q, run, (first_tile, end_tile), STEP, FORM)
    return state


@triton.jit
def share(tiles: tl.tensor, split: tl.tuple) -> tl.tuple:
    """The key tiles that one split of several takes, the first splits taking one more than the rest."""
    number, splits = split
    each, more = tiles // splits, tiles % splits
    return number * each + tl.minimum(number, more), (number + 1) * each + tl.minimum(number + 1, more)


@triton.jit
def _causal_limit(token: tl.tensor, sequence: Sequence, causal_block: tl.tensor) -> tl.tensor:
    """How many keys a query sees."""
    position = token + (sequence.keys - sequence.queries)
    block_end = (tl.maximum(position, 0) // causal_block + 1) * causal_block
    return tl.where(position < 0, 0, tl.minimum(block_end, sequence.keys))


@triton.jit
def _window_bounds(token: tl.tensor, sequence: Sequence, own: Own) -> tl.tuple:
    """The first key past the sinks that a query sees, and the key before which it stops."""
    block_end = round_down(token.to(tl.int64) + (sequence.keys - sequence.queries), own.causal_block) + own.causal_block
    floor = tl.maximum(block_end - own.window.recent, own.window.sink)
    return clamp(floor, sequence.keys).to(tl.int32), clamp(block_end + own.window.lookahead, sequence.keys).to(tl.int32)


@triton.jit
def round_down(x: tl.tensor, step: tl.tensor) -> tl.tensor:
    """To a multiple of `step`, on either side of 0."""
    return tl.where(x < 0, -tl.cdiv(tl.maximum(-x, 0), step), tl.maximum(x, 0) // step) * step
