"""Plain norms, as `adaln` without conditioning."""

from torch import Tensor, nn

from kinetrope import ops
from kinetrope.models.patching._replacement import Replacement
from kinetrope.models.patching._step import Step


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


LAYER_NORM = Step("LayerNorm", (nn.LayerNorm,), _layer_norm, reads=("normalized_shape", "weight", "bias", "eps"))
