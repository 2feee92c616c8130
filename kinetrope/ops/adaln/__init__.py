"""Adaptive layer norm and the gated residual."""

from kinetrope.ops.adaln.module import AdaLN
from kinetrope.ops.adaln.op import adaln, gated_residual, residual_adaln

__all__ = ["AdaLN", "adaln", "gated_residual", "residual_adaln"]
