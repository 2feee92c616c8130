"""Which frame is in which slot of a ring, for the twins. `kernels/ring/slots.py` describes the storage.

Clocks that can be read are worked on as Python integers, which is many times quicker than small tensors are.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kinetrope._tensors import is_readable

FLOOR, FLOOR_SINCE, SINKS_SINCE = range(3)  # a stream's marks

Rows = tuple[int, int, int, Any]  # a first batch row, its stream, how many rows go with it, and what they share


def frames_by_slot(clock: Tensor, slots: int, sink: int, dilation: int) -> Tensor:
    """[len(clock), slots]: the number of the frame in each slot, or −1."""
    slot, now = torch.arange(slots, device=clock.device), clock[:, None]
    first, newest = (sink + dilation - 1) // dilation, (now - 1) // dilation  # counting in steps of the dilation
    step = newest - (newest - first - (slot - sink)) % (slots - sink)
    frame = torch.where(slot < sink, slot, torch.where(step >= first, step * dilation, -1))
    return torch.where(frame < now, frame, -1)


def turns_before(frame: Tensor, sink: int, dilation: int) -> Tensor:
    """How many frames before this one have entered the cycle."""
    return (frame.clamp(min=sink) + dilation - 1) // dilation - (sink + dilation - 1) // dilation


def oldest_held(clock: Tensor, floor: Tensor, slots: int, sink: int, dilation: int) -> Tensor:
    """The frame before which a stream has lost all but its sinks, or 0 if it has lost none."""
    evicted = turns_before(clock, sink, dilation) - (slots - sink)
    return floor.maximum((evicted + (sink + dilation - 1) // dilation) * dilation * (evicted > 0))


def with_floor(marks: Tensor, floor: Tensor, clock: Tensor) -> Tensor:
    """The marks of streams that are now at `clock`, and hold no frame before `floor` but their sinks."""
    floor_since = torch.where(floor == marks[:, FLOOR], marks[:, FLOOR_SINCE].minimum(clock), clock)
    return torch.stack([floor, floor_since, marks[:, SINKS_SINCE].minimum(clock)], 1)


def is_lost(call: Any, clock: Tensor, marks: Tensor) -> Tensor:
    """For each batch row, with its stream's clock and marks: whether some of what a call at `at` saw is gone."""
    at, slots, (floor, floor_since, sinks_since) = call.at.long(), call.ring_k.shape[2] // call.frame_tokens, marks.T
    needed = (at - call.lookback).maximum(floor * (at >= floor_since))
    held = oldest_held(clock, floor, slots, call.sink_frames, call.dilation).minimum(at)
    rule = call.sink_frames, call.dilation
    evicted = turns_before(needed, *rule) < turns_before(held, *rule)
    return (at < 0) | (at > clock) | evicted | ((at > 0) & (at < sinks_since))


def locate_streams(clock: Tensor, stream_ids: Tensor | None, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each batch row's stream and clock, and whether it has one. A graph cannot drop rows, so padding borrows stream 0,
    at clock 0."""
    ids = torch.arange(batch, device=clock.device) if stream_ids is None else stream_ids.long()
    exists = (ids >= 0) & (ids < len(clock))
    ids = ids * exists
    return ids, clock[ids] * exists, exists


def stream_runs(streams: Sequence[int], values: Sequence[Any]) -> list[Rows]:
    """A batch as runs of neighbouring streams with equal values. Each row of padding, stream −1, stands alone."""
    runs: list[Rows] = []
    for row, (stream, value) in enumerate(zip(streams, values, strict=True)):
        if runs and runs[-1][1] >= 0 and (runs[-1][1] + runs[-1][2], runs[-1][3]) == (stream, value):
            runs[-1] = (*runs[-1][:2], runs[-1][2] + 1, value)
        else:
            runs.append((row, stream, 1, value))
    return runs


def read_streams(call: Any) -> tuple[list[int], list[int]]:
    """Each batch row's stream and clock, where they can be read. Padding is stream −1, at clock 0."""
    clocks = call.clock.tolist()
    ids = range(call.k.shape[0]) if call.stream_ids is None else call.stream_ids.tolist()
    streams = [stream if 0 <= stream < len(clocks) else -1 for stream in ids]
    return streams, [clocks[stream] if stream >= 0 else 0 for stream in streams]


def streams_are_readable(call: Any) -> bool:
    return is_readable(call.clock) and (call.stream_ids is None or is_readable(call.stream_ids))


def slot_runs(start: int, end: int, slots: int, sink: int, dilation: int) -> Iterator[tuple[slice, int, int]]:
    """Those of frames `start` to `end` that a ring at clock `end` holds, as runs: frames, first slot, end slot."""
    if start < min(end, sink):
        yield slice(start, min(end, sink)), start, min(end, sink)
    cycle, first, last = slots - sink, -(-sink // dilation), -(-end // dilation)  # in steps of the dilation
    step = max(first, -(-start // dilation), last - cycle)
    while step < last:
        slot = sink + (step - first) % cycle
        count = min(last - step, slots - slot)
        yield slice(step * dilation, (step + count) * dilation, dilation), slot, slot + count
        step += count
