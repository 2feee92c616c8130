"""Appending frames to a ring, and the checks that attending to one shares with that."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kinetrope._checks import FLOATS, INDICES, check_optional, check_shape, check_stream_values, check_tensor
from kinetrope.kernels.ring.call import AppendCall
from kinetrope.ops.quantize.op import quantized_rows
from kinetrope.ops.ring.formula import key_offsets_of
from kinetrope.ops.ring.slots import locate_streams, read_streams, slot_runs, stream_runs, streams_are_readable
from kinetrope.runtime import CPU, Op, Plan, cpu_route, kernel_planner, triton_route, twin_route


def check_frames(k: Tensor, v: Tensor, keys: Tensor, stream_ids: Tensor | None) -> None:
    """That k and v suit a ring with this storage."""
    ring = "the ring", keys
    check_tensor("k", k, FLOATS if keys.dtype is torch.int8 else [keys.dtype], "B,S,Hk,D", beside=ring)
    check_shape("k", k, (*k.shape[:2], keys.shape[1], keys.shape[3]), why="the ring's kv_heads and head_dim")
    check_tensor("v", v, [k.dtype], k.shape, why="as k", beside=ring)
    check_optional("stream_ids", stream_ids, INDICES, k.shape[:1], why="one for each batch row", beside=ring)
    if stream_ids is None and len(k) > len(keys):
        raise ValueError(f"k must have a batch of at most the ring's {len(keys)} streams, got {len(k)}")


def _check(call: AppendCall) -> None:
    check_frames(call.k, call.v, call.ring_k, call.stream_ids)
    if call.k.shape[1] % call.frame_tokens:
        raise ValueError(f"k must hold whole frames of {call.frame_tokens} tokens, got {call.k.shape[1]} tokens")


def _plain_appends(call: Any) -> tuple[AppendCall, AppendCall]:
    """An append to a ring of 8 bits, as one of the scales and then one of the bytes."""
    ids, clocks, exists = locate_streams(call.clock, call.stream_ids, len(call.k))
    if call.sets_offsets and call.k.numel():
        begins = (torch.arange(len(call.clock), device=ids.device)[:, None] == ids) & exists & (clocks == 0)
        chosen = key_offsets_of(call.k)[begins.int().argmax(1)]
        call.key_offsets.copy_(chosen.where(begins.any(1)[:, None, None], call.key_offsets))
    k, v = (quantized_rows(x, call.storage) for x in (call.k - call.key_offsets[ids, None], call.v))
    plain = replace(call, key_scales=None, value_scales=None, key_offsets=None, storage=None)
    scales = replace(plain, k=k.scales, v=v.scales, ring_k=call.key_scales, ring_v=call.value_scales, advance=False)
    return scales, replace(plain, k=k.values.view(torch.int8), v=v.values.view(torch.int8))


def _plan_on_cpu(call: AppendCall) -> Plan:
    if call.storage is None:
        return kernel_planner("cpu:plan_append")(call)

    def run(call: AppendCall) -> list[Tensor]:
        for part in _plain_appends(call):  # the kernel only copies, so any bytes can pass for float32
            floats = {name: getattr(part, name).view(torch.float32) for name in ("k", "v", "ring_k", "ring_v")}
            APPEND(replace(part, **floats), CPU)
        return []

    return run


def _twin(call: AppendCall) -> list[Tensor]:
    if call.storage is not None:
        return [output for part in _plain_appends(call) for output in _twin(part)]
    k, v, keys, values, clock, stream_ids = call.k, call.v, call.ring_k, call.ring_v, call.clock, call.stream_ids
    frame_tokens, sink, dilation = call.frame_tokens, call.sink_frames, call.dilation
    if k.numel() == 0:
        return []
    count, cycle = k.shape[1] // frame_tokens, keys.shape[2] // frame_tokens - sink
    if streams_are_readable(call):
        for row, stream, rows, now in stream_runs(*read_streams(call)):
            if stream < 0:
                continue
            for frames, first, end in slot_runs(now, now + count, sink + cycle, sink, dilation):
                for storage, new in ((keys, k), (values, v)):
                    taken = new[row : row + rows]
                    if end - first < count:
                        chosen_frames = slice(frames.start - now, frames.stop - now, frames.step)
                        taken = taken.unflatten(1, (count, frame_tokens))[:, chosen_frames].flatten(1, 2)
                    tokens = slice(first * frame_tokens, end * frame_tokens)
                    storage[stream : stream + rows, :, tokens] = taken.transpose(1, 2)
            clock[stream : stream + rows] = now + (count if call.advance else 0)
        return []

    ids, clocks, exists = locate_streams(clock, stream_ids, len(k))
    frame = clocks[:, None] + torch.arange(count, device=k.device)
    turn = frame // dilation - (sink + dilation - 1) // dilation
    lasts = frame // dilation + cycle > frame[:, -1:] // dilation  # or a later frame of this call takes its slot
    kept = (exists[:, None] & ((frame < sink) | ((frame % dilation == 0) & lasts))).flatten()
    slots = torch.where(frame < sink, frame, sink + turn % cycle).flatten()

    # A graph cannot drop writes, so a skipped frame repeats the write of a kept one or, if none is, changes nothing.
    chosen = torch.where(kept, torch.arange(len(kept), device=k.device), kept.int().argmax())
    source, slot = chosen // count, slots[chosen]
    for storage, new in ((keys, k), (values, v)):
        by_slot = storage.view(*storage.shape[:2], -1, frame_tokens, storage.shape[3])
        written = new.unflatten(1, (count, frame_tokens))[source, chosen % count].transpose(1, 2)
        by_slot[ids[source], :, slot] = torch.where(kept.any(), written, by_slot[ids[source], :, slot])
    if call.advance:
        clock.index_add_(0, ids, exists * count)
    return []


_ON_CPU = replace(cpu_route("cpu:plan_append"), planner=_plan_on_cpu)
APPEND: Op[AppendCall] = Op(
    "ring_append",
    AppendCall,
    [triton_route("forward:plan_append"), _ON_CPU, twin_route(_twin)],
    fake=lambda call: [],
    check=_check,
    check_values=lambda call: check_stream_values(call.stream_ids, len(call.clock)),
    is_8bit=lambda call: call.storage is not None,
    mutates=("ring_k", "ring_v", "clock", "key_scales", "value_scales", "key_offsets"),
)
