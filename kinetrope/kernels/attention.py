"""Flash attention over dense batches, packed spans and rings: one kernel, which differs in where it finds keys.

A program takes a tile of the queries that share one key head, grouped heads packed together so that each key is
read once for all of them. When that makes too few programs to fill the GPU, the keys are split among more.
"""

import triton
import triton.language as tl

from kinetrope.kernels.attention_loop import KeyRun, Scale, attend, empty_state
from kinetrope.kernels.attention_merge import plan_split
from kinetrope.kernels.ring import Geometry, find_stream, head_start, visible_rows
from kinetrope.kernels.rows import (
    Pieces,
    aligned,
    alignment,
    cast_pieces,
    head_offsets,
    load_pieces,
    scale_pieces,
    store_pieces,
)
from kinetrope.kernels.runtime.calls import AttentionCall, strides_of
from kinetrope.kernels.runtime.launch import Plan, allocator, current_target, filling, prepare
from kinetrope.kernels.runtime.tiles import VECTOR, ceil_div, power_of_2_above, power_of_2_below
from kinetrope.kernels.runtime.tuning import attention_tile

_LEAST_TILES_PER_SPLIT = 2
_LEAST_DOT_SIZE = 16


@triton.jit
def _find_span(
    cu_seqlens: tl.tensor, tile: tl.tensor, spans: tl.tensor, GROUP: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tuple:
    """The span that a tile belongs to, and its number there.

    Span i begins at tile `rows before it // QUERIES + i`, which leaves each enough tiles and wastes at most one.
    The tokens after the last span count as one more, which has no keys.
    """
    span = tl.zeros((), tl.int32)
    first_tile = tl.zeros((), tl.int64)
    last = spans
    while span < last:
        middle = (span + last + 1) // 2
        middle_tile = tl.maximum(tl.load(cu_seqlens + middle), 0).to(tl.int64) * GROUP // QUERIES + middle
        reached = middle_tile <= tile
        span = tl.where(reached, middle, span)
        first_tile = tl.where(reached, middle_tile, first_tile)
        last = tl.where(reached, last, middle - 1)
    return span, tl.maximum(tile - first_tile, 0).to(tl.int32)


@triton.jit
def _span_bounds(cu_seqlens: tl.tensor, span: tl.tensor, spans: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    """A span's first token and length, clamped, since nobody has checked them on a GPU."""
    first = tl.minimum(tl.maximum(tl.load(cu_seqlens + span), 0), tokens)
    end = tl.minimum(tl.maximum(tl.load(cu_seqlens + span + 1, mask=span < spans, other=tokens), first), tokens)
    return first.to(tl.int64), (end - first).to(tl.int32)


@triton.jit
def _causal_limit(token: tl.tensor, queries: tl.tensor, keys: tl.tensor, causal_block: tl.tensor) -> tl.tensor:
    """How many keys a query sees."""
    position = token + (keys - queries)
    return tl.where(position < 0, 0, tl.minimum((tl.maximum(position, 0) // causal_block + 1) * causal_block, keys))


@triton.jit(
    do_not_specialize=["samples", "q_tokens", "k_tokens", "tiles", "splits", "lookback", "causal_block"],
    do_not_specialize_on_alignment=["cu_seqlens_q", "cu_seqlens_k", "stream_ids"],
)
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    ring_k: tl.tensor,
    ring_v: tl.tensor,
    clock: tl.tensor,
    stream_ids: tl.tensor,
    out: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    ring: tl.tuple,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    k_tokens: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    lookback: tl.tensor,
    causal_block: tl.tensor,
    scale: Scale,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PIECES: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MASKED_KEYS: tl.constexpr,
    SPLIT: tl.constexpr,
    CAUSAL: tl.constexpr,
    NEGATE: tl.constexpr,
    PRECISION: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    # Programs that run together read the same keys, so L2 serves all but the first.
    tile = tl.program_id(0) % tiles
    split = tl.program_id(0) // tiles % splits
    kv_head = tl.program_id(0) // tiles // splits % KV_HEADS
    sample = (tl.program_id(0) // tiles // splits // KV_HEADS).to(tl.int64)

    if cu_seqlens_q is not None:
        span, tile = _find_span(cu_seqlens_q, tile, samples, GROUP, QUERIES)
        first_query, queries = _span_bounds(cu_seqlens_q, span, samples, q_tokens)
        first_key, keys = _span_bounds(cu_seqlens_k, span, samples, k_tokens)
        keys = tl.where((span < samples) & (tile * QUERIES // GROUP < queries), keys, 0)
        out_tokens = q_tokens.to(tl.int64)
    else:
        first_query, queries, first_key, keys = 0, q_tokens, 0, k_tokens
        out_tokens = q_tokens.to(tl.int64) * samples

    row = tile * QUERIES + tl.arange(0, QUERIES)
    token = row // GROUP
    head = kv_head * GROUP + row % GROUP
    valid = token < queries
    q += head_offsets(q_strides, sample, (first_query + token)[:, None], head[:, None], ALIGN)
    q_tile = load_pieces(q, valid[:, None], PIECES)
    if NEGATE:  # the inner loop takes no negative scale
        q_tile = cast_pieces(scale_pieces(cast_pieces(q_tile, tl.float32), -1.0), q.dtype.element_ty)
    k += head_offsets(k_strides, sample, first_key, kv_head, ALIGN)
    v += head_offsets(v_strides, sample, first_key, kv_head, ALIGN)
    k_stride = aligned(k_strides[1], ALIGN)
    v_stride = aligned(v_strides[1], ALIGN)

    # Of this call's own keys, every query of the tile sees `unmasked`, and some query sees `seen`.
    if CAUSAL:
        limit = _causal_limit(token, queries, keys, causal_block)
        unmasked = _causal_limit(tile * QUERIES // GROUP, queries, keys, causal_block)
        seen = _causal_limit((tile * QUERIES + QUERIES - 1) // GROUP, queries, keys, causal_block)
    else:
        limit = tl.full((QUERIES,), keys, tl.int32)
        unmasked, seen = keys, keys

    state = empty_state(QUERIES, PIECES)
    if ring_k is None:
        first_tile, end_tile = _share(tl.cdiv(seen, KEYS), split, splits)
    else:
        stream, exists = find_stream(stream_ids, sample, ring.streams)
        now = tl.where(exists, tl.maximum(tl.load(clock + stream), 0), 0)
        low, high_start, high = visible_rows(now, lookback, ring)
        low, high = low.to(tl.int32), high.to(tl.int32)
        first_tile, end_tile = _share(tl.cdiv(low, KEYS) + tl.cdiv(high, KEYS) + tl.cdiv(seen, KEYS), split, splits)
        ring_stride = tl.full((), HEAD_DIM, tl.int64)
        for part in range(2):
            rows = tl.where(part == 0, low, high)
            place = (head_start(stream, kv_head, ring, KV_HEADS) + tl.where(part == 0, 0, high_start)) * HEAD_DIM
            limits = tl.full((QUERIES,), rows, tl.int32)
            past = KeyRun(ring_k + place, ring_v + place, ring_stride, ring_stride, rows, rows, limits)
            state = attend(state, q_tile, past, first_tile, end_tile, scale, KEYS, MASKED_KEYS, PIECES, PRECISION)
            first_tile -= tl.cdiv(rows, KEYS)
            end_tile -= tl.cdiv(rows, KEYS)
    own = KeyRun(k, v, k_stride, v_stride, unmasked, seen, limit)
    state = attend(state, q_tile, own, first_tile, end_tile, scale, KEYS, MASKED_KEYS, PIECES, PRECISION)

    weighted, highest, total = state
    out_row = (split * out_tokens + sample * q_tokens + first_query + token) * (KV_HEADS * GROUP) + head
    result = scale_pieces(weighted, (1.0 / tl.where(total == 0, 1.0, total))[:, None])
    store_pieces(out + out_row[:, None] * HEAD_DIM, result, valid[:, None], PIECES)
    if SPLIT:
        log_totals = out + splits * out_tokens * (KV_HEADS * GROUP * HEAD_DIM)
        tl.store(log_totals + out_row, highest + tl.log2(total), mask=valid)


@triton.jit
def _share(tiles: tl.tensor, split: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """The key tiles that one split takes, the first splits taking one more than the rest."""
    each, more = tiles // splits, tiles % splits
    return split * each + tl.minimum(split, more), (split + 1) * each + tl.minimum(split + 1, more)


def _cut_head(head_dim: int) -> Pieces:
    """A head as two powers of two where that saves matrix work: 96 as 64 + 32, 72 as 64 + 16."""
    first = power_of_2_below(head_dim)
    second = max(power_of_2_above(head_dim - first), _LEAST_DOT_SIZE)
    if head_dim == first or second >= first:
        return ((0, head_dim, max(power_of_2_above(head_dim), _LEAST_DOT_SIZE)),)
    return (0, first, first), (first, head_dim - first, second)


def plan_attention(call: AttentionCall) -> Plan:
    q, k, v, scale, causal_block = call.q, call.k, call.v, call.scale, call.causal_block
    ring = None if call.ring_k is None else Geometry.of(call)
    spans = None if call.cu_seqlens is None else len(call.cu_seqlens) - 1
    # These bound one sequence, and only guide the tiling.
    if spans is None:
        most_queries, most_keys = q.shape[1], k.shape[1]
    else:
        most_queries, most_keys = call.max_seqlen, min(call.max_seqlen_k, len(k))
    if ring is not None:
        most_keys += (ring.sink + ceil_div(call.lookback, ring.dilation)) * ring.frame_tokens
    target = current_target(q.device)
    *_, q_tokens, heads, head_dim = q.shape
    kv_heads = k.shape[-2]
    group = heads // kv_heads
    scale = head_dim**-0.5 if scale is None else scale
    kind = "ring" if ring is not None else "dense" if spans is None else "varlen"
    tile = attention_tile(kind, target, q.dtype, head_dim, most_queries * group, q.shape[:-1].numel())
    batch = len(q) if spans is None else 1
    busy_tiles = ceil_div(q_tokens * group, tile.queries)
    tiles = busy_tiles if spans is None else q_tokens * group // tile.queries + spans + 1
    room = tile.waves * target.processors // max(batch * kv_heads * busy_tiles, 1)
    splits = max(1, min(room, ceil_div(most_keys, tile.keys) // _LEAST_TILES_PER_SPLIT))
    pieces = _cut_head(head_dim)
    # Masked tiles pass through registers, so they are halved, as far as that leaves each thread 128 bits to load.
    full_width_keys = tile.warps * target.warp_size * VECTOR // pieces[-1][2]
    strides = [strides_of(x, 3) for x in (q, k, v)]
    launch = prepare(
        attention_kernel,
        q.device,
        batch * kv_heads * splits * tiles if q.numel() else 0,
        tile.warps,
        tile.stages,
        q_strides=strides[0],
        k_strides=strides[1],
        v_strides=strides[2],
        ring=ring,
        samples=batch if spans is None else spans,
        q_tokens=q_tokens,
        k_tokens=k.shape[-3],
        tiles=tiles,
        splits=splits,
        lookback=0 if ring is None else call.lookback,
        causal_block=min(causal_block or 1, max(k.shape[-3], 1)),
        scale=Scale.of(scale),
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=head_dim,
        PIECES=pieces,
        QUERIES=tile.queries,
        KEYS=tile.keys,
        MASKED_KEYS=min(tile.keys, max(tile.keys // 2, full_width_keys, _LEAST_DOT_SIZE)),
        SPLIT=splits > 1,
        CAUSAL=causal_block is not None,
        NEGATE=scale < 0,
        PRECISION="tf32" if call.tf32 else "ieee",
        ALIGN=alignment(*(stride for triple in strides for stride in triple)),
    )
    return filling(launch, call, allocator(q)) if splits == 1 else plan_split(launch, call, splits, target)
