"""What the recipes for both libraries share: plain norms, heads, and RoPE's tables."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops

CosSin = Sequence[Tensor]


def tables_obstacle(tables: CosSin | None) -> str | None:
    """The op gives its tables no gradient."""
    return "learned RoPE tables" if tables is not None and any(table.requires_grad for table in tables) else None


def leave_unturned(tables: CosSin, before: int = 0, after: int = 0) -> list[Tensor]:
    """cos and sin with more rows, for tokens that have no position."""
    return [F.pad(table, (0, 0, before, after), value=value) for table, value in zip(tables, (1, 0), strict=True)]


def in_heads(projected: Iterable[Tensor], head_dim: int) -> list[Tensor]:
    return [torch.unflatten(x, -1, (-1, head_dim)) for x in projected]


def normalise(x: Tensor, norm: str, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last axis, whatever the others are."""
    rows = x if x.dim() in (2, 3) else x.reshape(-1, x.shape[-1])
    y = ops.adaln(rows, norm=norm, weight=weight, bias=bias, eps=eps)
    return y if rows is x else y.view(x.shape)
