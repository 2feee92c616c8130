"""Triton kernels for streaming world models, video diffusion transformers and vision encoders."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope import ops as ops
    from kinetrope.bench.recording import record as record
    from kinetrope.integrations.patching import patch as patch, unpatch as unpatch
    from kinetrope.ops._routes import backend as backend

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = exports(
    __name__,
    {"ops": "ops", "ops._routes": "backend", "integrations.patching": "patch unpatch", "bench.recording": "record"},
)
