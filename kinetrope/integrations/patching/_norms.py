"""Plain norms, as `adaln` without conditioning."""

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching._replacement import Replacement
from kinetrope.integrations.patching._step import Step


def normalise(x: Tensor, norm: str, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last axis, whatever the others are."""
    rows = x if x.dim() in (2, 3) else x.reshape(-1, x.shape[-1])
    y = ops.adaln(rows, norm=norm, weight=weight, bias=bias, eps=eps)
    return y if rows is x else y.view(x.shape)


def _layer_norm(call: Replacement, input: Tensor) -> Tensor:
    norm = call.module
    if len(norm.normalized_shape) != 1:
        call.count("more than one axis")
        return call.original(input)
    return normalise(input, "layer", norm.weight, norm.bias, norm.eps)


def _rms_norm(call: Replacement, hidden_states: Tensor) -> Tensor:
    weight = call.module.weight
    # Mixed-precision training keeps float32 weights beside 16-bit activations, and the product takes the wider type.
    x = hidden_states
    if x.dtype is not weight.dtype:
        x = x.to(torch.promote_types(x.dtype, weight.dtype))
    return normalise(x, "rms", weight, None, call.module.variance_epsilon)


def rms_norm(cls: type[nn.Module]) -> Step:
    """The step for one of transformers' RMS norms, of which each model has a class of its own."""
    return Step("RMSNorm", (cls,), _rms_norm, reads=("weight", "variance_epsilon"), children=())


LAYER_NORM = Step("LayerNorm", (nn.LayerNorm,), _layer_norm, reads=("normalized_shape", "weight", "bias", "eps"))
