"""The formulas of `ring_attention` and `RingKV.append`, on a plain list of every frame."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinetrope.ops.attention.formula import attention
from kinetrope.ops.quantize.formula import quantize
from kinetrope.runtime.context import current_target


def visible_frames(clock: int, frames: int, window: int, sink: int, dilation: int) -> list[int]:
    """Which of all earlier frames a call that brings `frames` new ones sees."""
    return [g for g in range(clock) if g < sink or (g % dilation == 0 and g >= clock + frames - (window - sink))]


class Frames(NamedTuple):
    """What a ring stands for."""

    history: Tensor  # [k or v, stream, frame, token, head, channel]
    window: int
    sink: int
    dilation: int
    storage: torch.dtype | None

    def visible(self, tokens: int, appended: int = 0) -> list[int]:
        """To a call with this many tokens in its frames, after some more frames have been appended."""
        clock, frame_tokens = self.history.shape[2:4]
        return visible_frames(clock + appended, tokens // frame_tokens, self.window, self.sink, self.dilation)

    def held(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype) if self.storage is None else quantize(x, self.storage).dequantize(dtype)

    def append(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """Returns the keys and values that the next frame could see."""
        frame_tokens = self.history.shape[3]
        frames = torch.cat([self.history.to(k.dtype), torch.stack([k, v]).unflatten(2, (-1, frame_tokens))], 2)
        seen = frames[:, :, self.visible(frame_tokens, k.shape[1] // frame_tokens)]
        return list(self.held(seen.flatten(2, 3), k.dtype))


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, ring: Frames, *, extra: int = 0, sink_q: Tensor | None = None, **options: Any
) -> Any:
    past_k, past_v = ring.held(ring.history[:, :, ring.visible(k.shape[1] - extra)].flatten(2, 3), q.dtype)
    past, sinks = past_k.shape[1], min(ring.sink, ring.history.shape[2]) * ring.history.shape[3]
    on_geforce = current_target(q.device).name in ("sm_89", "sm_120") and ring.history.itemsize == 2
    if on_geforce and ring.storage is torch.int8 and q.shape[-1] % 32 == 0 and sink_q is None:
        sink_q, sinks = ring.held(q, q.dtype), past  # there q is in INT8 too, against all of the past
    keys, values = torch.cat([past_k, k], 1), torch.cat([past_v, v], 1)
    return attention(q, keys, values, past=past, sink_q=sink_q, sinks=sinks, **options)
