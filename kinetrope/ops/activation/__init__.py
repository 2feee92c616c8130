"""An MLP's activation."""

from kinetrope.ops.activation.linear import linear_gelu
from kinetrope.ops.activation.op import activation

__all__ = ["activation", "linear_gelu"]
