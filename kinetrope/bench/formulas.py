"""Each op written out in plain PyTorch, in its inputs' dtype. They share no code with the ops, which they judge."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms(x: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # as every model does: squares overflow float16
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def qk_norm(x: Tensor, norm: str | None, weight: Tensor | None, eps: float) -> Tensor:
    if norm is None:
        return x
    y = rms(x.flatten(-2) if norm == "token" else x, eps)
    return (y if weight is None else y * weight).to(x.dtype).reshape(x.shape)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin = cos.to(x.dtype)[..., None, :], sin.to(x.dtype)[..., None, :]
    if interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = torch.cat((a * cos - b * sin, a * sin + b * cos), -1)
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def per_token(conditioning: Tensor, x: Tensor, index: Tensor | None) -> Tensor:
    """Conditioning in any of its forms, as something that broadcasts against x."""
    if index is not None:
        return conditioning[index]
    if conditioning.dim() == 4:
        conditioning = conditioning[:, :, 0]
    if conditioning.dim() < x.dim():
        return conditioning.unsqueeze(-2)
    return conditioning.repeat_interleave(x.shape[-2] // max(conditioning.shape[-2], 1), -2)


def adaln(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: str = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    index: Tensor | None = None,
) -> Tensor:
    if norm == "layer":
        weight, bias = (t if t is None else t.to(x.dtype) for t in (weight, bias))
        y = F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    else:
        y = rms(x, eps) if weight is None else rms(x, eps) * weight
        y = y if bias is None else y + bias
    y = y if scale is None else y * (1 + per_token(scale, x, index))
    return (y if shift is None else y + per_token(shift, x, index)).to(x.dtype)


def gated_residual(x: Tensor, branch: Tensor, gate: Tensor | None = None, *, index: Tensor | None = None) -> Tensor:
    return (x + (branch if gate is None else per_token(gate, x, index) * branch)).to(x.dtype)


def residual_adaln(
    x: Tensor, branch: Tensor, gate: Tensor | None = None, *modulation: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    x = gated_residual(x, branch, gate, index=options.get("index"))
    return x, adaln(x, *modulation, **options)


def activation(x: Tensor, function: str, *, up: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    x = x if bias is None else x + bias.unsqueeze(-2)
    y = F.silu(x) if function == "silu" else F.gelu(x, approximate="tanh")
    return y if up is None else y * up


def block_causal(queries: int, keys: int, causal_block: int, device: torch.device, past: int = 0) -> Tensor:
    """[queries, past + keys]: all of the past, and what `causal_block` leaves of the keys."""
    query, key = torch.arange(queries, device=device)[:, None], torch.arange(-past, keys, device=device)
    return (key < 0) | (key // causal_block <= (query + keys - queries) // causal_block)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, causal_block: int | None = None, past: int = 0
) -> Tensor:
    """On [..., S, H, D], a head at a time to bound the memory. The first `past` keys are never masked."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    group = q.shape[-2] // k.shape[-2]
    heads = []
    for head in range(q.shape[-2]):
        scores = q[..., head, :] @ k[..., head // group, :].mT * scale
        if causal_block is None:
            weights = scores.softmax(-1)
        else:
            hidden = ~block_causal(q.shape[-3], k.shape[-3] - past, causal_block, q.device, past)
            weights = scores.masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1).masked_fill(hidden, 0)
        heads.append(weights @ v[..., head // group, :])
    return torch.stack(heads, -2)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Sequence[int],
    k_bounds: Sequence[int],
    *,
    scale: float | None = None,
    causal_block: int | None = None,
) -> Tensor:
    spans = zip(pairwise(bounds), pairwise(k_bounds), strict=True)
    outputs = [attention(q[a:b], k[c:d], v[c:d], scale=scale, causal_block=causal_block) for (a, b), (c, d) in spans]
    return torch.cat([*outputs, torch.zeros_like(q[bounds[-1] :])])


def visible_frames(clock: int, frames: int, window: int, sink: int, dilation: int) -> list[int]:
    """Which of all earlier frames a call that brings `frames` new ones sees."""
    return [g for g in range(clock) if g < sink or (g % dilation == 0 and g >= clock + frames - (window - sink))]


def pixel_shuffle_downsample(
    x: Tensor, grids: Sequence[tuple[int, int]], factor: int = 2, *, order: str = "channel", rows: Tensor | None = None
) -> Tensor:
    channels = x.shape[1]
    images = (x if rows is None else x[rows]).split([height * width for height, width in grids])
    merged = []
    for image, (height, width) in zip(images, grids, strict=True):
        cells = image.reshape(height // factor, factor, width // factor, factor, channels)
        cells = cells.permute((0, 2, 4, 1, 3) if order == "channel" else (0, 2, 1, 3, 4))
        merged.append(cells.reshape(height * width // factor**2, channels * factor**2))
    return merged[0] if len(merged) == 1 else torch.cat(merged)


def token_confidence(logits: Tensor, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    probabilities = (wide if temperature in (0, 1) else wide / temperature).softmax(-1)
    tokens = logits.argmax(-1)
    return tokens, probabilities.gather(-1, tokens[..., None])[..., 0]


def grouped_linear(x: Tensor, weight: Tensor, ends: Sequence[int]) -> Tensor:
    """One product for each group that has rows, as the models' own loops over experts make."""
    y = x.new_zeros(len(x), weight.shape[1])
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        if start < end or not group:
            y[start:end] = x[start:end] @ weight[group].T
    return y
