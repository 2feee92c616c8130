"""The tools that need no GPU: interpreting, tracing and compiling."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.kernels.offline import harness as harness

__getattr__, __dir__, __all__ = exports(__name__, {"harness": "harness"})
