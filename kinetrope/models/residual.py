"""What a transformer's layers hand to each other."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from kinetrope.ops import adaln, residual_adaln


class Residual(NamedTuple):
    """The stream is `h + gate · branch`. Its add is left to whichever norm comes next, to be fused with it."""

    h: Tensor
    branch: Tensor | None = None
    gate: Tensor | None = None

    def normed(self, scale: Tensor | None = None, shift: Tensor | None = None, **options: Any) -> tuple[Tensor, Any]:
        """The stream, and what `adaln` makes of it."""
        if self.branch is None:
            return self.h, adaln(self.h, scale, shift, **options)
        return residual_adaln(self.h, self.branch, self.gate, scale, shift, **options)

    def through(self, norm: nn.LayerNorm | nn.RMSNorm, **options: Any) -> tuple[Tensor, Any]:
        """The stream, and what this layer would make of it."""
        if isinstance(norm, nn.RMSNorm):
            return self.normed(norm="rms", weight=norm.weight, eps=norm.eps, **options)
        return self.normed(weight=norm.weight, bias=norm.bias, eps=norm.eps, **options)
