"""Flash attention over dense batches, packed spans and rings: one kernel, which differs in where it finds keys.

A program takes a tile of the queries that share one key head, grouped heads packed together so that each key is
read once for all of them. When that makes too few programs to fill the GPU, the keys are split among more.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.attention_keys import (
    Own,
    Ring,
    Window,
    attend_all,
    attend_past,
    find_past,
    find_queries,
    load_rows,
    query_rows,
    share,
    with_sign,
)
from kinetrope.kernels.attention_loop import Form, Scale, log_sum_exp, softmax_step, zero_pieces
from kinetrope.kernels.attention_merge import plan_split
from kinetrope.kernels.ring import Geometry
from kinetrope.kernels.rows import Pieces, alignment, scale_pieces, store_pieces
from kinetrope.kernels.runtime.calls import AttentionCall, strides_of
from kinetrope.kernels.runtime.launch import Plan, allocator, current_target, filling, prepare
from kinetrope.kernels.runtime.targets import Target
from kinetrope.kernels.runtime.tiles import VECTOR, AttentionTile, ceil_div, power_of_2_above, power_of_2_below
from kinetrope.kernels.runtime.tuning import attention_tile

LENGTHS = ["samples", "q_tokens", "k_tokens", "tiles", "lookback", "causal_block", "mask_stride"]
INDICES = ["cu_seqlens_q", "cu_seqlens_k", "stream_ids", "at", "key_mask"]

_LEAST_TILES_PER_SPLIT = 2
_LEAST_DOT_SIZE = 16
NO_WINDOW = Window(recent=2**62, sink=0, lookahead=0)


# Triton specialises on every number in a tuple, so lengths come one by one, and are grouped inside.
@triton.jit(do_not_specialize=[*LENGTHS, "splits"], do_not_specialize_on_alignment=INDICES)
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    key_mask: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    ring_k: tl.tensor,
    ring_v: tl.tensor,
    clock: tl.tensor,
    marks: tl.tensor,
    stream_ids: tl.tensor,
    at: tl.tensor,
    sink_q: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    sink_q_strides: tl.tuple,
    mask_stride: tl.tensor,
    geometry: Geometry,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    k_tokens: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    lookback: tl.tensor,
    causal_block: tl.tensor,
    window: Window,
    scale: Scale,
    SPLIT: tl.constexpr,
    FORM: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    # Programs that run together read the same keys, so L2 serves all but the first.
    tile = tl.program_id(0) % tiles
    split = tl.program_id(0) // tiles % splits
    sequence, first_row = find_queries(
        (cu_seqlens_q, cu_seqlens_k), (samples, q_tokens, k_tokens), tile, tl.program_id(0) // tiles // splits, FORM
    )
    rows = query_rows(sequence, first_row, FORM)
    highest, total = tl.full((FORM.queries,), float("-inf"), tl.float32), tl.full((FORM.queries,), 0, tl.float32)
    state = zero_pieces(FORM.queries, PIECES), highest, total

    past = None
    if ring_k is not None:
        ring = Ring(ring_k, ring_v, clock, marks, stream_ids, at, geometry, lookback)
        past = find_past(ring, sequence, sink_q is not None, FORM)
        if sink_q is not None:
            q_tile = with_sign(load_rows(sink_q, sink_q_strides, sequence, rows, FORM, PIECES), FORM)
            sinks = tl.zeros((), tl.int32), past.apart
            sink_tiles = share(tl.cdiv(past.apart, FORM.keys), (splits - 1 - split, splits))  # the last have least else
            state = attend_past(state, q_tile, past, sinks, sink_tiles, scale, softmax_step, FORM, PIECES)
    q_tile = with_sign(load_rows(q, q_strides, sequence, rows, FORM, PIECES), FORM)
    own = Own(k, v, k_strides, v_strides, causal_block, window, key_mask, mask_stride)
    weighted, highest, total = attend_all(
        state, q_tile, sequence, first_row, own, past, (split, splits), scale, softmax_step, FORM, PIECES
    )
    if past is not None and at is not None:
        total = tl.where(past.lost, float("nan"), total)

    HEADS: tl.constexpr = FORM.kv_heads * FORM.group
    token, head, valid = rows
    out_tokens = q_tokens.to(tl.int64) * (samples if cu_seqlens_q is None else 1)
    out_row = (split * out_tokens + sequence.sample * q_tokens + sequence.first_query + token) * HEADS + head
    result = scale_pieces(weighted, (1.0 / tl.where(total == 0, 1.0, total))[:, None])
    store_pieces(out + out_row[:, None] * FORM.head_dim, result, valid[:, None], PIECES)
    if SPLIT:
        log_totals = out + splits * out_tokens * (HEADS * FORM.head_dim)
        tl.store(log_totals + out_row, highest + tl.log2(total), mask=valid)
    elif out_lse is not None:
        tl.store(out_lse + out_row, log_sum_exp(highest, total, scale), mask=valid)


def _cut_head(head_dim: int) -> Pieces:
    """A head as two powers of two where that saves matrix work: 96 as 64 + 32, 72 as 64 + 16."""
    first = power_of_2_below(head_dim)
    second = max(power_of_2_above(head_dim - first), _LEAST_DOT_SIZE)
    if head_dim == first or second >= first:
        return ((0, head_dim, max(power_of_2_above(head_dim), _LEAST_DOT_SIZE)),)
    return (0, first, first), (first, head_dim - first, second)


def scale_of(call: AttentionCall) -> float:
    return call.q.shape[-1] ** -0.5 if call.scale is None else float(call.scale)


def shared_arguments(call: AttentionCall, tile: AttentionTile, target: Target, *others: Tensor) -> dict[str, Any]:
    """What the forward and backward kernels all take. `others` are further tensors of q's shape that they read."""
    q, k, causal_block, scale = call.q, call.k, call.causal_block, scale_of(call)
    window = None
    if call.recent is not None:
        window = Window(call.recent, call.sink, call.lookahead)
    elif call.lookahead:
        window = NO_WINDOW._replace(lookahead=call.lookahead)
    elif causal_block is not None:
        causal_block = min(causal_block, max(k.shape[-3], 1))  # so that a block's end fits in 32 bits
    pieces = _cut_head(q.shape[-1])
    # Masked tiles pass through registers, so they are halved, as far as that leaves each thread 128 bits to load.
    full_width_keys = tile.warps * target.warp_size * VECTOR // pieces[-1][2]
    strides = [strides_of(x, 3) for x in (q, k, call.v, call.sink_q, *others)]
    return {
        "warps": tile.warps,
        "stages": tile.stages,
        "q_strides": strides[0],
        "k_strides": strides[1],
        "v_strides": strides[2],
        "mask_stride": None if call.key_mask is None else strides_of(call.key_mask, 1)[0],
        "samples": len(q) if call.cu_seqlens is None else len(call.cu_seqlens) - 1,
        "q_tokens": q.shape[-3],
        "k_tokens": k.shape[-3],
        "causal_block": causal_block or 1,
        "window": window,
        "scale": Scale.of(scale, call.softcap),
        "PIECES": pieces,
        "FORM": Form(
            kv_heads=k.shape[-2],
            group=q.shape[-2] // k.shape[-2],
            head_dim=q.shape[-1],
            queries=tile.queries,
            keys=tile.keys,
            masked_keys=min(tile.keys, max(tile.keys // 2, full_width_keys, _LEAST_DOT_SIZE)),
            causal=causal_block is not None,
            negate=scale < 0,
            precision="tf32" if call.tf32 else "ieee",
            align=alignment(*(stride for triple in strides for stride in triple)),
        ),
    }


def ring_arguments(call: AttentionCall) -> dict[str, Any]:
    return {
        "sink_q_strides": None if call.sink_q is None else strides_of(call.sink_q, 3),
        "geometry": None if call.ring_k is None else Geometry.of(call),
        "lookback": 0 if call.ring_k is None else call.lookback,
    }


def count_tiles(call: AttentionCall, rows: int, tile_rows: int) -> tuple[int, int]:
    """The key heads in the batch, and the tiles that each takes. `find_span` says why packed spans take more."""
    if call.cu_seqlens is None:
        return len(call.k) * call.k.shape[-2], ceil_div(rows, tile_rows)
    return call.k.shape[-2], rows // tile_rows + len(call.cu_seqlens)


def _longest(call: AttentionCall) -> tuple[int, int]:
    """The most queries of one sequence, and the most keys that one sees. They only guide the tiling."""
    if call.cu_seqlens is None:
        queries, keys = call.q.shape[1], call.k.shape[1]
    else:
        queries, keys = call.max_seqlen, min(call.max_seqlen_k, len(call.k))
    if call.ring_k is not None:
        return queries, keys + (call.sink + ceil_div(call.lookback, call.dilation)) * call.frame_tokens
    return queries, keys if call.window is None else min(keys, call.window + call.lookahead)


def plan_attention(call: AttentionCall) -> Plan:
    q, target = call.q, current_target(call.q.device)
    group, (most_queries, most_keys) = q.shape[-2] // call.k.shape[-2], _longest(call)
    kind = "ring" if call.ring_k is not None else "dense" if call.cu_seqlens is None else "varlen"
    tile = attention_tile(kind, target, q.dtype, q.shape[-1], most_queries * group, q.shape[:-1].numel())
    kv_heads, tiles = count_tiles(call, q.shape[-3] * group, tile.queries)
    room = tile.waves * target.processors // max(kv_heads * ceil_div(q.shape[-3] * group, tile.queries), 1)
    splits = max(1, min(room, ceil_div(most_keys, tile.keys) // _LEAST_TILES_PER_SPLIT))
    arguments = shared_arguments(call, tile, target) | ring_arguments(call)
    programs = kv_heads * splits * tiles if q.numel() else 0
    launch = prepare(attention_kernel, q.device, programs, **arguments, tiles=tiles, splits=splits, SPLIT=splits > 1)
    outputs = allocator(q), allocator(q, q.shape[:-1], dtype=torch.float32) if call.return_lse else None
    if splits == 1:
        return filling(launch, call, *outputs)
    return plan_split(launch, call, splits, arguments["scale"], *outputs)
