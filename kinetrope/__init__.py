"""Triton kernels for streaming world models, video diffusion transformers and vision encoders."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kinetrope import ops
    from kinetrope.models.patching import patch, unpatch
    from kinetrope.ops._routes import backend

__version__ = "0.1.0"
__all__ = ["backend", "ops", "patch", "unpatch"]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "backend": "kinetrope.ops._routes",
    "patch": "kinetrope.models.patching",
    "unpatch": "kinetrope.models.patching",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("kinetrope.ops")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'kinetrope' has no attribute {name!r}")
