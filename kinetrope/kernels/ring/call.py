"""The arguments of `RingKV.append`, which `kinetrope.ops` explains."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


@dataclass
class AppendCall:
    k: Tensor
    v: Tensor
    ring_k: Tensor
    ring_v: Tensor
    clock: Tensor
    stream_ids: Tensor | None
    frame_tokens: int
    sink_frames: int
    dilation: int
    advance: bool = True  # the clock
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    key_offsets: Tensor | None = None
    storage: torch.dtype | None = None
    sets_offsets: bool = False  # of the streams that are at clock 0


class Slots(NamedTuple):
    """A ring's sizes, which `slots.py` explains."""

    streams: int
    frame_tokens: int
    sink: int
    dilation: int
    cycle: int

    @classmethod
    def of(cls, call: Any) -> "Slots":
        slots = call.ring_k.shape[2] // call.frame_tokens
        return cls(len(call.ring_k), call.frame_tokens, call.sink_frames, call.dilation, slots - call.sink_frames)
