"""Flash attention over dense batches, packed spans and rings: one kernel, which differs in where it finds keys.

A program takes a tile of the queries that share one key head, grouped heads packed together so that each key is
read once for all of them. Tiles that would leave SMs idle have their keys split among several programs, as in
flash decoding, and a second launch merges their results. Each such program writes a *part*: its tile's outputs in
float32, and then the log of each row's total weight, which is -inf if it had no keys.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels import rows as row_ops
from kinetrope.kernels.attention import keys
from kinetrope.kernels.attention.call import GEFORCE, AttentionCall, PackedCall, RingCall
from kinetrope.kernels.attention.eight_bits import PACKED_TILE, QuantizedRun, attend_8bit
from kinetrope.kernels.attention.keys import Inputs, Own, Ring, Window, kernel_tensors, load_rows, with_sign
from kinetrope.kernels.attention.loop import Form, Query, Scale, log_sum_exp, softmax_step, zero_pieces
from kinetrope.kernels.attention.packing import find_packed, packing
from kinetrope.kernels.attention.tiles import AttentionTile, attention_tile
from kinetrope.kernels.ring.call import Slots
from kinetrope.kernels.rows import Pieces, alignment, load_shared_row, multiply_pieces, scale_pieces, store_pieces
from kinetrope.runtime import VECTOR, Target, ceil_div, current_target, power_of_2_above, power_of_2_below
from kinetrope.runtime.launch import Plan, Runner, allocator, prepare, strides_of
from kinetrope.runtime.tiles import KeySplit, choose_split

_LEAST_TILES_PER_SPLIT = 2
_LEAST_DOT_SIZE = 16
NO_WINDOW = Window(recent=2**62, sink=0, lookahead=0)


@triton.jit
def find_work(batch: tl.tuple, grid: tl.tuple, SPLIT: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """A program's sequence, its first row there, its part, and which split it is of how many.

    The whole tiles of all samples come first, and their part is negative. `whole` counts one sample's.
    `batch` is as for `find_queries`.
    """
    # Programs that run together read the same keys, so L2 serves all but the first.
    tiles, whole, splits = grid
    tile, part, split = tl.program_id(0), tl.cast(-1, tl.int32), (tl.cast(0, tl.int32), tl.cast(1, tl.int32))
    if SPLIT:
        samples, of_a_sample = batch[2] if batch[0] is None else 1, tiles * FORM.kv_heads
        first = 0 if whole is None else whole
        part, others = tl.program_id(0) - samples * first, of_a_sample - first
        later = tl.maximum(part, 0)
        tile, number = later // others // splits * of_a_sample + first + later % others, later // others % splits
        if whole is not None:
            tile = tl.where(part < 0, tl.program_id(0) // whole * of_a_sample + tl.program_id(0) % whole, tile)
            splits = tl.where(part < 0, 1, splits)
        split = number, splits
    sequence, first_row = keys.find_queries(batch, tile % tiles, tile // tiles, FORM)
    return sequence, first_row, part, split


@triton.jit(**keys.UNSPECIALISED)
def attention_kernel(
    inputs: Inputs,
    storage: tl.tuple,  # a ring's `Storage`, what is `Packed` with k and v, or None
    key_mask: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    stream_ids: tl.tensor,
    at: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    parts: tl.tensor,
    strides: tl.tuple,
    mask_stride: tl.tensor,
    slots: Slots,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    k_tokens: tl.tensor,
    tiles: tl.tensor,
    whole: tl.tensor,
    splits: tl.tensor,
    lookback: tl.tensor,
    causal_block: tl.tensor,
    window: Window,
    scale: Scale,
    FORM: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    batch = cu_seqlens_q, cu_seqlens_k, samples, q_tokens, k_tokens
    sequence, first_row, part, split = find_work(batch, (tiles, whole, splits), parts is not None, FORM)
    rows = keys.query_rows(sequence, first_row + tl.arange(0, FORM.queries), FORM)
    highest = tl.full((FORM.queries,), 0 if FORM.bounded else float("-inf"), tl.float32)
    state = zero_pieces(FORM.queries, PIECES), highest, tl.full((FORM.queries,), 0, tl.float32)

    past = None
    if slots is not None:
        past = keys.find_past(Ring(storage, slots, stream_ids, at, lookback), sequence, inputs.sink_q is not None, FORM)
        if inputs.sink_q is not None:
            q = Query(with_sign(load_rows(inputs.sink_q, strides.sink_q, sequence, rows, FORM), FORM), first_row, scale)
            sinks = tl.zeros((), tl.int32), past.apart
            # Shared out in reverse, which evens the load.
            sink_tiles = keys.share(tl.cdiv(past.apart, FORM.keys), (split[1] - 1 - split[0], split[1]))
            state = keys.attend_past(state, q, past, sinks, sink_tiles, softmax_step, FORM)
    q = Query(with_sign(load_rows(inputs.q, strides.q, sequence, rows, FORM), FORM), first_row, scale)
    if FORM.past == "packed":
        tile, units, count = find_packed(storage, sequence, FORM)
        unmasked, seen, limit = count, count, None
        if storage.hidden is not None:
            limit = count - tl.load(storage.hidden + sequence.sample * q_tokens + tl.minimum(rows[0], q_tokens - 1))
            unmasked, seen = tl.min(limit).to(tl.int32), tl.max(limit).to(tl.int32)
        k, v = inputs.k + tile * (PACKED_TILE * FORM.head_dim), inputs.v + tile * (PACKED_TILE * FORM.head_dim)
        run = QuantizedRun(k, v, storage.k_scales + tile, None, None, unmasked, seen, limit)
        mine = keys.share(tl.cdiv(seen, FORM.keys), split)
        weighted, highest, total = attend_8bit(state, q, run, mine, FORM)
        weighted = multiply_pieces(weighted, load_shared_row(units, FORM))
    else:
        own = Own(inputs, strides, sequence, causal_block, window, key_mask, mask_stride)
        state = keys.attend_all(state, q, own, past, split, softmax_step, FORM)
        weighted, highest, total = state
    if past is not None and at is not None:
        total = tl.where(past.lost, float("nan"), total)

    result, valid = scale_pieces(weighted, (1.0 / tl.where(total == 0, 1.0, total))[:, None]), rows[2]
    if parts is not None:
        row, is_part = tl.arange(0, FORM.queries), valid & (part >= 0)
        parts += part.to(tl.int64) * (FORM.queries * (FORM.head_dim + 1))
        store_pieces(parts + row[:, None] * FORM.head_dim, result, is_part[:, None], FORM)
        tl.store(parts + FORM.queries * FORM.head_dim + row, highest + tl.log2(total), mask=is_part)
        valid &= part < 0
    if out is not None:
        row = keys.output_rows(sequence, rows, q_tokens, FORM)
        store_pieces(out + row[:, None] * FORM.head_dim, result, valid[:, None], FORM)
        if out_lse is not None:
            tl.store(out_lse + row, log_sum_exp(highest, total, scale), mask=valid)


@triton.jit(**keys.UNSPECIALISED)
def attention_merge_kernel(
    parts: tl.tensor,
    cu_seqlens_q: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    tiles: tl.tensor,
    others: tl.tensor,
    splits: tl.tensor,
    blocks: tl.tensor,
    scale: Scale,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average the parts of one of a tile's `blocks` of rows, each weighted by its share of the softmax."""
    block, other = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    sample, other = other // others, other % others
    tile = (sample + 1) * tiles * FORM.kv_heads - others + other
    batch = cu_seqlens_q, cu_seqlens_q, samples, q_tokens, q_tokens
    sequence, first_row = keys.find_queries(batch, tile % tiles, tile // tiles, FORM)
    rows = keys.query_rows(sequence, first_row + block * ROWS + tl.arange(0, ROWS), FORM)
    row, exists = block * ROWS + tl.arange(0, ROWS)[:, None], rows[2][:, None]

    weighted = tl.full((ROWS, triton.next_power_of_2(FORM.head_dim)), 0, tl.float32)
    highest = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, splits, SPLITS):
        # Several splits a step, so that their loads are in flight together.
        split = first + tl.arange(0, SPLITS).to(tl.int64)[:, None, None]
        part = parts + ((sample * splits + split) * others + other) * (FORM.queries * (FORM.head_dim + 1))
        valid = (split < splits) & exists
        log_total = tl.load(part + FORM.queries * FORM.head_dim + row, mask=valid, other=float("-inf"))
        new_highest = tl.maximum(highest, tl.max(log_total, axis=0))
        base = tl.where(new_highest == float("-inf"), 0.0, new_highest)
        weights = tl.exp2(log_total - base)
        decay = tl.exp2(highest - base)
        outputs = row_ops.load_pieces(part + row * FORM.head_dim, valid, FORM)[0]
        weighted = weighted * decay + tl.sum(outputs * weights, axis=0)
        total = total * decay + tl.sum(weights, axis=0)
        highest = new_highest
    place = keys.output_rows(sequence, rows, q_tokens, FORM)[:, None]
    store_pieces(out + place * FORM.head_dim, (weighted / tl.where(total == 0, 1.0, total),), exists, FORM)
    if out_lse is not None:
        tl.store(out_lse + place, log_sum_exp(highest, total, scale), mask=exists)


def cut_head(head_dim: int, least: int) -> Pieces:
    """A head as two powers of two where that saves matrix work: 96 as 64 + 32, 72 as 64 + 16."""
    first = power_of_2_below(head_dim)
    second = max(power_of_2_above(head_dim - first), least)
    if head_dim == first or second >= first:
        return ((0, head_dim, max(power_of_2_above(head_dim), least)),)
    return (0, first, first), (first, head_dim - first, second)


def scale_of(call: AttentionCall) -> float:
    return call.q.shape[-1] ** -0.5 if call.scale is None else float(call.scale)


def shared_arguments(call: AttentionCall, tile: AttentionTile, target: Target, **others: Tensor) -> dict[str, Any]:
    """What the forward and backward kernels take alike. `others` are further tensors of q's shape that they read."""
    q, k, causal_block, scale = call.q, call.k, call.causal_block, scale_of(call)
    window = None
    if call.recent is not None:
        window = Window(call.recent, call.sink, call.lookahead)
    elif call.lookahead:
        window = NO_WINDOW._replace(lookahead=call.lookahead)
    elif causal_block is not None:
        causal_block = min(causal_block, max(k.shape[-3], 1))  # so that a block's end fits in 32 bits
    pieces = cut_head(q.shape[-1], 32 if k.dtype is torch.int8 else _LEAST_DOT_SIZE)
    # Masked tiles pass through registers, so they are halved, as far as that leaves each thread 128 bits to load.
    full_width_keys = tile.warps * target.warp_size * VECTOR // pieces[-1][2]
    sink_q = {} if call.sink_q is None else {"sink_q": call.sink_q}
    strides = row_ops.stride_tuple(3, q=q, k=k, v=call.v, **sink_q, **others)
    heads, sides = (k.shape[-2], q.shape[-2] // k.shape[-2], q.shape[-1], pieces), (tile.queries, tile.keys)
    masked_keys = min(tile.keys, max(tile.keys // 2, full_width_keys, _LEAST_DOT_SIZE))
    align, precision = alignment(*chain(*strides)), "tf32" if call.tf32 else "ieee"
    return {
        "warps": tile.warps,
        "stages": tile.stages,
        "strides": strides,
        "mask_stride": None if call.key_mask is None else strides_of(call.key_mask, 1)[0],
        "slots": Slots.of(call) if isinstance(call, RingCall) else None,
        "lookback": call.lookback if isinstance(call, RingCall) else 0,
        "samples": len(q) if call.cu_seqlens is None else len(call.cu_seqlens) - 1,
        "q_tokens": q.shape[-3],
        "k_tokens": k.shape[-3],
        "causal_block": causal_block or 1,
        "window": window,
        "scale": Scale.of(scale, call.softcap),
        "PIECES": pieces,
        "FORM": Form(*heads, *sides, masked_keys, causal_block is not None, scale < 0, precision, align),
    }


def count_tiles(call: AttentionCall, rows: int, tile_rows: int) -> tuple[int, int]:
    """The key heads in the batch, and the tiles that each takes. `find_span` says why packed spans take more."""
    if call.cu_seqlens is None:
        return len(call.k) * call.k.shape[-2], ceil_div(rows, tile_rows)
    return call.k.shape[-2], rows // tile_rows + len(call.cu_seqlens)


def plan_attention(call: AttentionCall) -> Plan:
    if call.quant is not None:
        return plan_packed(call, torch.float16, plan_attention)
    target = current_target(call.q.device)
    tile = attention_tile(call, target)
    arguments = shared_arguments(call, tile, target)
    form = _forward_form(arguments["FORM"], call, target)
    if form.half_sums and form.head_dim == 128:  # a whole head's float16 sums beside its float32 ones spill
        form = form._replace(pieces=((0, 64, 64), (64, 64, 64)))
    arguments |= {"FORM": form, "PIECES": form.pieces}
    return plan_forward(attention_kernel, call, arguments, tile.waves * target.processors)


def plan_packed(call: AttentionCall, values: torch.dtype, planner: Callable[[PackedCall], Plan]) -> Plan:
    target = current_target(call.q.device)
    target.require(call.storage)
    return packing(call, values, shared_arguments(call, AttentionTile(1, 1, 1, 1), target), planner)


def plan_forward(kernel: Any, call: AttentionCall, arguments: dict[str, Any], places: int) -> Plan:
    """For a kernel with this one's tensors and grid, of which `places` programs run at once."""
    q, form = call.q, arguments["FORM"]
    kv_heads, tiles = count_tiles(call, q.shape[-3] * form.group, form.queries)
    samples = kv_heads // form.kv_heads if q.numel() else 0
    most_splits = ceil_div(call.longest[1], form.keys) // _LEAST_TILES_PER_SPLIT
    split = choose_split(samples, tiles * form.kv_heads, most_splits, places)
    arguments = arguments | {"tiles": tiles, "whole": split.whole or None, "splits": split.splits}
    launch = prepare(kernel, q.device, samples * (split.whole + split.others * split.splits), **arguments)
    new_output, new_lse = allocator(q), allocator(q, q.shape[:-1], dtype=torch.float32)
    part_size = form.queries * (form.head_dim + 1)
    new_parts = allocator(q, [samples * split.others * split.splits * part_size], dtype=torch.float32)
    merge = _prepare_merge(call, arguments, split) if split.others else None

    def run(call: AttentionCall) -> list[Tensor]:
        out, lse = new_output(), new_lse() if call.return_lse else None
        if merge is None:
            launch(*kernel_tensors(call), out, lse, None)
        else:
            parts = new_parts()
            launch(*kernel_tensors(call), *((out, lse) if split.whole else (None, None)), parts)
            merge(parts, call.cu_seqlens, out, lse)
        return [out] if lse is None else [out, lse]

    return run


def _prepare_merge(call: AttentionCall, arguments: dict[str, Any], split: KeySplit) -> Runner:
    """`arguments` are those of the launch that writes the parts."""
    q, form = call.q, arguments["FORM"]
    split_tiles = split.others * (len(q) if call.cu_seqlens is None else 1)
    rows = min(max(1, current_target(q.device).warp_size * VECTOR // power_of_2_above(form.head_dim)), form.queries)
    blocks = ceil_div(min(form.queries, q.shape[-3] * form.group), rows)
    sizes: Any = {name: arguments[name] for name in ("samples", "q_tokens", "tiles", "splits")}
    sizes |= {"others": split.others, "blocks": blocks, "scale": arguments["scale"] if call.return_lse else None}
    sizes |= {"FORM": form._replace(pieces=row_ops.whole(form.head_dim)), "ROWS": rows, "SPLITS": 8}
    # There are few rows, or the keys would not have been split.
    return prepare(attention_merge_kernel, q.device, split_tiles * blocks, warps=1, **sizes)


def _forward_form(form: Form, call: AttentionCall, target: Target) -> Form:
    target.require(call.storage)
    if isinstance(call, PackedCall):
        return form._replace(past="packed", half_sums=target.name in GEFORCE and call.q.dtype.itemsize == 2)
    if call.has_int8_scores(target.name):
        return form._replace(past="int8-scores", half_sums=True)  # its float16 weights need the running maximum
    if call.storage is not None:
        form = form._replace(past="int8" if call.storage is torch.int8 else "fp8", wgmma=target.name == "sm_90")
    bounded = call.is_bounded
    # Only wgmma runs beside other instructions. Elsewhere the longer lives of two tiles would spill, or gain nothing.
    has_room = form.head_dim == 128 or (bounded and form.head_dim == 64)
    plain = call.key_mask is None and call.softcap is None and call.storage is None and call.q.dtype.itemsize == 2
    return form._replace(bounded=bounded, overlapped=target.name == "sm_90" and has_room and plain)
