"""What transformers' models share: their norms, their attention layers, and which calls of those the ops cover."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope._checks import is_head_dim
from kinetrope.integrations._layers import CosSin, in_heads, normalise, options_for, tables_obstacle
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.attention import NAME
from kinetrope.integrations.patching._step import Decline, Miniature, PatchedMethod, Step
from kinetrope.integrations.transformers_internals import IDLE_ARGUMENTS, attention_implementation, sdpa_is_replaced


def attention_obstacle(
    layer: Any, dropout: float, causal: bool, options: dict[str, Any], tables: CosSin | None = None
) -> str | None:
    """Why this call of a transformers layer is more than plain attention, `causal` or not. None if it is not."""
    # Only SDPA says everything through its mask. Eager attention returns its weights, unasked, for hooks to collect,
    # and flash attention finds packed sequences in the positions.
    if (implementation := attention_implementation(layer)) not in ("sdpa", NAME):
        return f"attn_implementation is {implementation}"
    if implementation == "sdpa" and sdpa_is_replaced():
        return "sdpa was replaced"
    if layer.training and dropout:
        return "dropout"
    asked = options.get("is_causal")
    if layer.is_causal != causal or (asked is not None and asked != causal):
        return "is_causal was changed"
    for name, value in options.items():
        if value is not None and name != "is_causal" and name not in IDLE_ARGUMENTS:
            return f"argument {name}"
    if not is_head_dim(layer.head_dim):
        return f"head size {layer.head_dim}"
    return tables_obstacle(tables)


def masking(layer: Any, mask: object, batch: int) -> dict[str, Any] | None:
    """The options of `attention` that give this layer's mask, or None if there are none."""
    if mask is None:
        return {"causal_block": 1} if layer.is_causal else {}
    return options_for(layer, mask, batch, getattr(layer, "sliding_window", None))


def project_heads(layer: Any, x: Tensor) -> list[Tensor]:
    """A transformers layer's q, k and v, each `[...,H,D]`."""
    return in_heads([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], layer.head_dim)


def halves(tables: CosSin, head_dim: int) -> tuple[Tensor, Tensor]:
    """Of a transformers model's own cos and sin, which carry its RoPE scaling and hold each angle twice."""
    return tables[0].narrow(-1, 0, head_dim // 2), tables[1].narrow(-1, 0, head_dim // 2)


def attention_step(name: str, cls: type[nn.Module], run: Callable[..., Any], children: str, *reads: str) -> Step:
    """`reads` are what it needs besides the attributes that all such layers have."""
    return Step(name, cls, run, reads=("config", "head_dim", "is_causal", *reads), children=tuple(children.split()))


def miniature(model: Any, **inputs: Tensor) -> Miniature:
    """One that can generate does, so that its cache is checked too."""

    def run() -> Tensor:
        if not hasattr(model, "generate"):
            return model(**inputs).last_hidden_state
        output = model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
        return torch.stack(output.logits)

    return model, run


def _layer_norm(norm: Any, input: Tensor) -> Tensor | Decline:
    if len(norm.normalized_shape) != 1:
        return Decline("more than one axis")
    return normalise(input, "layer", norm.weight, norm.bias, norm.eps)


def _rms_norm(norm: Any, hidden_states: Tensor) -> Tensor:
    weight = norm.weight
    # Mixed-precision training keeps float32 weights beside 16-bit activations, and the product takes the wider type.
    x = hidden_states
    if x.dtype is not weight.dtype:
        x = x.to(torch.promote_types(x.dtype, weight.dtype))
    return normalise(x, "rms", weight, None, norm.variance_epsilon)


def can_fold(q_norm: Any, k_norm: Any, attention: type) -> bool:
    are_stock = all(type(norm).__module__ == attention.__module__ for norm in (q_norm, k_norm))
    are_alike = are_stock and q_norm.variance_epsilon == k_norm.variance_epsilon
    return are_alike and not any(is_hooked(norm, (PatchedMethod,)) for norm in (q_norm, k_norm))


def rms_norm(cls: type[nn.Module]) -> Step:
    """The step for one of transformers' RMS norms, of which each model has a class of its own."""
    return Step("RMSNorm", cls, _rms_norm, reads=("weight", "variance_epsilon"), children=())


LAYER_NORM = Step("LayerNorm", nn.LayerNorm, _layer_norm, reads=("normalized_shape", "weight", "bias", "eps"))
