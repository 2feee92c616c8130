"""Adaptive layer norm and the gated residual."""

from kinetrope.ops.adaln.op import AdaLN, adaln, gated_residual, residual_adaln

__all__ = ["AdaLN", "adaln", "gated_residual", "residual_adaln"]
