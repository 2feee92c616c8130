"""The ops that only stream memory, compiled for CPUs by Numba. They have no backward.

A kernel takes a range of rows and the call's arguments. `vectors` has what it computes with, and `launch` compiles
it and shares its rows among torch's threads. Modules load on first use, since Numba is optional and slow to import.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kinetrope.kernels.cpu import (
        activation,
        adaln,
        attention,
        confidence,
        experts,
        grouped,
        quantize,
        ring,
        rope,
        shuffle,
    )

__all__ = [
    "activation",
    "adaln",
    "attention",
    "confidence",
    "experts",
    "grouped",
    "quantize",
    "ring",
    "rope",
    "shuffle",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
