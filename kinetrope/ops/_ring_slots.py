"""Which frame is in which slot of a ring, for the twins. `kernels/ring.py` describes the storage.

Clocks that can be read are worked on as Python integers, which is many times quicker than small tensors are.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kinetrope._checks import is_readable

Rows = tuple[int, int, int, int]  # a first batch row, its stream, how many rows go with it, and their clock


def frames_by_slot(clock: Tensor, slots: int, sink: int, dilation: int) -> Tensor:
    """[len(clock), slots]: the number of the frame in each slot, or −1."""
    slot, now = torch.arange(slots, device=clock.device), clock[:, None]
    first, newest = (sink + dilation - 1) // dilation, (now - 1) // dilation  # counting in steps of the dilation
    step = newest - (newest - first - (slot - sink)) % (slots - sink)
    frame = torch.where(slot < sink, slot, torch.where(step >= first, step * dilation, -1))
    return torch.where(frame < now, frame, -1)


def locate_streams(clock: Tensor, stream_ids: Tensor | None, batch: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each batch row's stream and clock, and whether it has one. Padding borrows stream 0, at clock 0."""
    ids = torch.arange(batch, device=clock.device) if stream_ids is None else stream_ids.long()
    exists = (ids >= 0) & (ids < len(clock))
    ids = ids * exists
    return ids, clock[ids] * exists, exists


def read_streams(clock: Tensor, stream_ids: Tensor | None, batch: int) -> list[Rows] | None:
    """The batch as runs of neighbouring streams at one clock, if that can be read. Padding is stream −1, at clock 0."""
    if not is_readable(clock) or not (stream_ids is None or is_readable(stream_ids)):
        return None
    clocks = clock.tolist()
    runs: list[Rows] = []
    for row, stream in enumerate(range(batch) if stream_ids is None else stream_ids.tolist()):
        stream, now = (stream, clocks[stream]) if 0 <= stream < len(clocks) else (-1, 0)
        if runs and runs[-1][1] >= 0 and (runs[-1][1] + runs[-1][2], runs[-1][3]) == (stream, now):
            runs[-1] = (*runs[-1][:2], runs[-1][2] + 1, now)
        else:
            runs.append((row, stream, 1, now))
    return runs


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
