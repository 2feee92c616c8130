"""The arguments of `RingKV.append`, which `kinetrope.ops` explains."""

from dataclasses import dataclass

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
