"""An MLP's activation."""

from kinetrope.ops.activation.op import activation, linear_gelu

__all__ = ["activation", "linear_gelu"]
