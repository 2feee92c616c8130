"""Thin model wrappers and patches, built from the ops alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kinetrope.models.navit import NaViT, NaViTConfig, NaViTPreprocessor
    from kinetrope.models.waypoint import (
        QUANTS,
        TAEHV,
        CtrlInput,
        Snapshot,
        Waypoint,
        WaypointConfig,
        World,
        WorldEngine,
        WorldPool,
    )

__all__ = [
    "QUANTS",
    "TAEHV",
    "CtrlInput",
    "NaViT",
    "NaViTConfig",
    "NaViTPreprocessor",
    "Snapshot",
    "Waypoint",
    "WaypointConfig",
    "World",
    "WorldEngine",
    "WorldPool",
]

# Loaded on first use, so that taking one model, or a patch, imports no other.
_HOMES = {name: f"kinetrope.models.{'navit' if name.startswith('NaViT') else 'waypoint'}" for name in __all__}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'kinetrope.models' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
