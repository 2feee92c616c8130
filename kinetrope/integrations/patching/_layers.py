"""What several families share: plain norms, projections into heads, and which attention calls the ops cover."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope import ops
from kinetrope._checks import check_head_dim
from kinetrope.integrations import _transformers
from kinetrope.integrations._masks import options_for
from kinetrope.integrations.attention import NAME
from kinetrope.integrations.patching._step import Call, Decline, Step


def attention_obstacle(layer: Any, dropout: float, causal: bool, options: dict[str, Any]) -> str | None:
    """Why this call of a transformers layer is more than plain attention, `causal` or not. None if it is not."""
    # Only SDPA says everything through its mask. Eager attention returns its weights, unasked, for hooks to collect,
    # and flash attention finds packed sequences in the positions.
    if (implementation := _transformers.attention_implementation(layer)) not in ("sdpa", NAME):
        return f"attn_implementation is {implementation}"
    if implementation == "sdpa" and _transformers.sdpa_is_replaced():
        return "sdpa was replaced"
    if layer.training and dropout:
        return "dropout"
    asked = options.get("is_causal")
    if layer.is_causal != causal or (asked is not None and asked != causal):
        return "is_causal was changed"
    for name, value in options.items():
        if value is not None and name != "is_causal" and name not in _transformers.IDLE_ARGUMENTS:
            return f"argument {name}"
    try:
        check_head_dim("head_dim", layer.head_dim)
    except ValueError:
        return f"head size {layer.head_dim}"
    return None


def masking(layer: Any, mask: object, batch: int) -> dict[str, Any] | None:
    """The options of `attention` that give this layer's mask, or None if there are none."""
    if mask is None:
        return {"causal_block": 1} if layer.is_causal else {}
    return options_for(layer, mask, batch, getattr(layer, "sliding_window", None))


def leave_unturned(tables: Sequence[Tensor], before: int = 0, after: int = 0) -> list[Tensor]:
    """cos and sin with more rows, for tokens that have no position."""
    return [F.pad(table, (0, 0, before, after), value=value) for table, value in zip(tables, (1, 0), strict=True)]


def in_heads(projected: Iterable[Tensor], head_dim: int) -> list[Tensor]:
    return [torch.unflatten(x, -1, (-1, head_dim)) for x in projected]


def project_heads(layer: Any, x: Tensor) -> list[Tensor]:
    """A transformers layer's q, k and v, each `[...,H,D]`."""
    return in_heads([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], layer.head_dim)


def rotate_halves(q: Tensor, k: Tensor, tables: Sequence[Tensor], **norm: Any) -> tuple[Tensor, Tensor]:
    cos, sin = halves(tables, q.shape[-1])
    return ops.rope(q, k, cos, sin, **norm)


def halves(tables: Sequence[Tensor], head_dim: int) -> tuple[Tensor, Tensor]:
    """Of a transformers model's own cos and sin, which carry its RoPE scaling and hold each angle twice."""
    return tables[0].narrow(-1, 0, head_dim // 2), tables[1].narrow(-1, 0, head_dim // 2)


def normalise(x: Tensor, norm: str, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last axis, whatever the others are."""
    rows = x if x.dim() in (2, 3) else x.reshape(-1, x.shape[-1])
    y = ops.adaln(rows, norm=norm, weight=weight, bias=bias, eps=eps)
    return y if rows is x else y.view(x.shape)


def _layer_norm(call: Call, input: Tensor) -> Tensor | Decline:
    norm = call.module
    if len(norm.normalized_shape) != 1:
        return Decline("more than one axis")
    return normalise(input, "layer", norm.weight, norm.bias, norm.eps)


def _rms_norm(call: Call, hidden_states: Tensor) -> Tensor:
    weight = call.module.weight
    # Mixed-precision training keeps float32 weights beside 16-bit activations, and the product takes the wider type.
    x = hidden_states
    if x.dtype is not weight.dtype:
        x = x.to(torch.promote_types(x.dtype, weight.dtype))
    return normalise(x, "rms", weight, None, call.module.variance_epsilon)


def rms_norm(cls: type[nn.Module]) -> Step:
    """The step for one of transformers' RMS norms, of which each model has a class of its own."""
    return Step("RMSNorm", cls, _rms_norm, reads=("weight", "variance_epsilon"), children=())


LAYER_NORM = Step("LayerNorm", nn.LayerNorm, _layer_norm, reads=("normalized_shape", "weight", "bias", "eps"))
