"""The formulas of `ring_attention` and `RingKV.append`, on a plain list of every frame."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinetrope.kernels.attention.call import GEFORCE
from kinetrope.ops.attention.formula import attention
from kinetrope.ops.quantize.formula import quantize
from kinetrope.runtime.context import TWIN, context, current_target


def visible_frames(clock: int, frames: int, window: int, sink: int, dilation: int) -> list[int]:
    """Which of all earlier frames a call that brings `frames` new ones sees."""
    return [g for g in range(clock) if g < sink or (g % dilation == 0 and g >= clock + frames - (window - sink))]


def key_offsets_of(k: Tensor) -> Tensor:
    """What a ring of 8 bits takes off a stream's keys, `[B,Hk,D]`, going by four of the first that it gets.

    A bias in a few channels would use up a row's range. It is what all four have, where that is far larger than their
    spread. A lesser one is left, since RoPE may turn it round, and an offset would then double it.
    """
    low, high = torch.stack([k[:, (k.shape[1] - 1) * part // 4] for part in range(1, 5)], 1).float().aminmax(dim=1)
    common, spread = low.clamp(min=0).minimum(high), high - low if k.shape[1] > 1 else high.abs()
    return common.where(common.abs() > 6 * spread.mean(-1, keepdim=True), 0)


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

    def held(self, frames: Tensor, numbers: list[int], dtype: torch.dtype) -> tuple[Tensor, Tensor, Any]:
        """Of `frames` like the history, those with these numbers: the keys less their offsets, the values, and the
        offsets. The history counts as one append."""
        k, v = frames[:, :, numbers].flatten(2, 3)
        if self.storage is None or not numbers:
            return k.to(dtype), v.to(dtype), 0
        offsets = key_offsets_of((self.history if self.history.numel() else frames)[0].flatten(1, 2))[:, None]
        k, v = (quantize(x, self.storage).dequantize(dtype) for x in (k.float() - offsets, v))
        return k, v, offsets.to(dtype)

    def append(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """Returns the keys and values that the next frame could see."""
        frame_tokens = self.history.shape[3]
        frames = torch.cat([self.history.to(k.dtype), torch.stack([k, v]).unflatten(2, (-1, frame_tokens))], 2)
        k, v, offsets = self.held(frames, self.visible(frame_tokens, k.shape[1] // frame_tokens), k.dtype)
        return [k + offsets, v]


def ring_attention(
    q: Tensor, k: Tensor, v: Tensor, ring: Frames, *, extra: int = 0, sink_q: Tensor | None = None, **options: Any
) -> Any:
    past_k, past_v, offsets = ring.held(ring.history, ring.visible(k.shape[1] - extra), q.dtype)
    past, sinks = past_k.shape[1], min(ring.sink, ring.history.shape[2]) * ring.history.shape[3]
    keys, values = torch.cat([past_k + offsets, k], 1), torch.cat([past_v, v], 1)
    on_geforce = current_target(q.device).name in GEFORCE and ring.history.itemsize == 2 and context.backend != TWIN
    suits_int8_scores = ring.storage is torch.int8 and q.shape[-1] % 32 == 0 and sink_q is None
    if on_geforce and suits_int8_scores and not options.get("quant"):
        # The kernel there rounds q to INT8 against the past, but not against its offsets, which become more channels.
        options = {"scale": q.shape[-1] ** -0.5} | {name: x for name, x in options.items() if x is not None}
        keys = torch.cat([keys - offsets, torch.zeros_like(keys) + offsets], -1)
        sink_q, q, sinks = torch.cat([quantize(q, torch.int8).dequantize(q.dtype), q], -1), q.tile(2), past
    return attention(q, keys, values, past=past, sink_q=sink_q, sinks=sinks, **options)
