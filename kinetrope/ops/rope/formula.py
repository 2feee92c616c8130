"""The formulas of `rope` and `rope_with_value_residual`."""

from typing import Any

import torch
from torch import Tensor

from kinetrope.ops.adaln.formula import rms


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin = (table.to(x.dtype) if table.dim() == 4 else table.to(x.dtype)[..., None, :] for table in (cos, sin))
    if interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = torch.cat((a * cos - b * sin, a * sin + b * cos), -1)
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def qk_norm(
    x: Tensor, norm: str | None, weight: Tensor | None, eps: float, mean_square: Tensor | None = None
) -> Tensor:
    if norm is None:
        return x
    y = x.flatten(-2) if norm == "token" else x
    y = rms(y, eps) if mean_square is None else (y * torch.rsqrt(mean_square + eps)[..., None]).to(x.dtype)
    return (y if weight is None else y * weight).to(x.dtype).reshape(x.shape)


def normalised(
    q: Tensor, k: Tensor | None, *, norm: str | None = None, eps: float = 1e-6, **given: Any
) -> list[Tensor]:
    """q and any k, each with its own `weight` and `mean_square` of those given."""
    sides = {name: x for name, x in (("q", q), ("k", k)) if x is not None}
    return [
        qk_norm(x, norm, given.get(f"{name}_weight"), eps, given.get(f"{name}_mean_square"))
        for name, x in sides.items()
    ]


def rope(q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *, interleaved: bool = False, **norm: Any) -> list[Any]:
    return [rotate(x, cos, sin, interleaved) for x in normalised(q, k, **norm)] + [None] * (k is None)


def rope_with_value_residual(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, first_v: Tensor, share: Tensor, **options: Any
) -> list[Tensor]:
    return [*rope(q, k, cos, sin, **options), v.lerp(first_v, share.to(v.dtype))]
