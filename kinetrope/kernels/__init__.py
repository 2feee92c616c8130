"""The Triton kernels and their launchers. Private: use them through `kinetrope.ops`.

A kernel module holds device code and a `plan_*` function. A planner looks only at its tensors' shapes, strides
and dtypes, and returns a function that allocates and launches, so the arithmetic on sizes is done once per shape.

Kernel modules load on first use. `runtime/` works where Triton is not installed.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from kinetrope._moved import follow

if TYPE_CHECKING:
    from kinetrope.kernels import (
        activation,
        adaln,
        adaln_backward,
        attention,
        attention_backward,
        attention_hopper,
        attention_merge,
        confidence,
        cpu,
        experts,
        grouped,
        offline,
        quantize,
        quantized_linear,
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
    "attention_backward",
    "attention_hopper",
    "attention_merge",
    "confidence",
    "cpu",
    "experts",
    "grouped",
    "offline",
    "quantize",
    "quantized_linear",
    "ring",
    "rope",
    "rope_backward",
    "shuffle",
]


def __getattr__(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}") if name in __all__ else follow(__name__, name)
