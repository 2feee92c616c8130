"""The Triton kernels and their launchers. Private: use them through `kinetrope.ops`.

A kernel module holds device code and a `plan_*` function. A planner looks only at its tensors' shapes, strides
and dtypes, and returns a function that allocates and launches, so the arithmetic on sizes is done once per shape.

Kernel modules load on first use. `launch`, `targets` and `tiles` work where Triton is not installed.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kinetrope.kernels import (
        activation,
        adaln,
        adaln_backward,
        attention,
        confidence,
        cpu,
        grouped,
        harness,
        ring,
        rope,
        rope_backward,
        shuffle,
    )

__all__ = [
    "activation",
    "adaln",
    "adaln_backward",
    "attention",
    "confidence",
    "cpu",
    "grouped",
    "harness",
    "ring",
    "rope",
    "rope_backward",
    "shuffle",
]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
