"""Appending frames to a ring, whose storage `slots.py` describes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels import rows as row_ops
from kinetrope.kernels.quantize.forward import rounding, store_quantized
from kinetrope.kernels.ring.call import AppendCall, Slots
from kinetrope.kernels.ring.slots import find_stream, head_start, turns_before
from kinetrope.kernels.rows import RowForm, head_offsets, load_floats, load_pieces, store_pieces
from kinetrope.runtime import Plan, ceil_div, fit, getter, power_of_2_above, prepare, row_tile, tensor_names
from kinetrope.runtime.context import current_target

_CLOCKS = tl.constexpr(64)  # that one program advances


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
    key_offsets: tl.tensor,
    strides: tl.tuple,
    ring: Slots,
    length: tl.tensor,
    KV_HEADS: tl.constexpr,
    SETS_OFFSETS: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length.to(tl.int64) * KV_HEADS, FORM.rows)
    sample = tl.program_id(0) // tiles
    row = tl.program_id(0) % tiles * FORM.rows + tl.arange(0, FORM.rows)[:, None]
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

    keys = load_pieces(k + head_offsets(strides.k, sample, token, head, FORM.align), kept, FORM)
    values = load_pieces(v + head_offsets(strides.v, sample, token, head, FORM.align), kept, FORM)
    if FORM.rounding is None:
        store_pieces(ring_k + place * FORM.width, keys, kept, FORM)
        store_pieces(ring_v + place * FORM.width, values, kept, FORM)
    else:
        key_offsets += (stream * KV_HEADS + head) * FORM.width
        if SETS_OFFSETS and now == 0:  # each program works out `key_offsets_of` for itself, so that none waits
            low, high = float("inf"), float("-inf")
            for part in tl.static_range(1, 5):
                key = k + head_offsets(strides.k, sample, (length.to(tl.int64) - 1) * part // 4, head, FORM.align)
                key = load_floats(key, kept, FORM)[0]
                low, high = tl.minimum(low, key), tl.maximum(high, key, propagate_nan=tl.PropagateNan.ALL)
            common, spread = tl.minimum(tl.maximum(low, 0.0), high), tl.where(length > 1, high - low, tl.abs(high))
            offsets = tl.where(tl.abs(common) > 6 * tl.sum(spread, 1, keep_dims=True) / FORM.width, common, 0.0)
            store_pieces(key_offsets, (offsets,), exists & (token == 0), FORM)
        else:
            offsets = load_pieces(key_offsets, kept, FORM)[0]
        keys, values = (keys[0].to(tl.float32) - offsets,), (values[0].to(tl.float32),)
        store_quantized(ring_k + place * FORM.width, key_scales + place, keys, kept, FORM)
        store_quantized(ring_v + place * FORM.width, value_scales + place, values, kept, FORM)


@triton.jit(do_not_specialize=["samples", "streams", "frames"], do_not_specialize_on_alignment=["stream_ids"])
def ring_advance_kernel(
    clock: tl.tensor, stream_ids: tl.tensor, samples: tl.tensor, streams: tl.tensor, frames: tl.tensor
) -> None:
    """A launch of its own, since every program of the append reads the clock."""
    sample = tl.program_id(0) * _CLOCKS + tl.arange(0, _CLOCKS)
    stream, exists = find_stream(stream_ids, tl.minimum(sample, samples - 1), streams)
    exists &= sample < samples
    tl.store(clock + stream, tl.load(clock + stream, mask=exists, other=0) + frames, mask=exists)


def plan_append(call: AppendCall) -> Plan:
    k, v = call.k, call.v
    target = current_target(k.device)
    samples, length, kv_heads, head_dim = k.shape
    tile = row_tile("ring_append", target, k.dtype, str(head_dim), vectors=2)
    block = power_of_2_above(head_dim)
    rows = fit(max(tile.elements(target) // block, 1), length * kv_heads, target)
    strides, bits = row_ops.stride_tuple(3, k=k, v=v), rounding(call.storage, target)
    form = RowForm(head_dim, block, rows, row_ops.alignment(*strides.k, *strides.v), row_ops.whole(head_dim), bits)
    sizes: Any = {"strides": strides, "ring": Slots.of(call), "length": length, "KV_HEADS": kv_heads, "FORM": form}
    programs = samples * form.count_blocks(length * kv_heads)
    append = prepare(ring_append_kernel, k.device, programs, tile.warps, **sizes, SETS_OFFSETS=call.sets_offsets)
    sizes = {"samples": samples, "streams": len(call.clock), "frames": length // call.frame_tokens}
    advance = prepare(ring_advance_kernel, k.device, ceil_div(samples, _CLOCKS.value) * call.advance, warps=1, **sizes)

    tensors = getter(tensor_names(AppendCall))

    def run(call: AppendCall) -> list[Tensor]:
        append(*tensors(call))
        advance(call.clock, call.stream_ids)
        # So that a backward that would read the old past raises.
        torch.autograd.graph.increment_version((call.ring_k, call.ring_v, call.clock))
        return []

    return run
