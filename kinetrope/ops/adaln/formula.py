"""The formulas of the AdaLN ops."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def rms(x: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # as every model does: squares overflow float16
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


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
