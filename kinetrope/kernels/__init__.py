"""The Triton kernels and their launchers. Private: use them through `kinetrope.ops`.

A kernel module holds device code and a `plan_*` function. A planner looks only at its tensors' shapes, strides
and dtypes, and returns a function that allocates and launches, so the arithmetic on sizes is done once per shape.

Kernel modules load on first use. `runtime/` works where Triton is not installed.
"""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.kernels import (
        activation as activation,
        adaln as adaln,
        adaln_backward as adaln_backward,
        attention as attention,
        attention_backward as attention_backward,
        attention_hopper as attention_hopper,
        attention_merge as attention_merge,
        confidence as confidence,
        cpu as cpu,
        experts as experts,
        grouped as grouped,
        offline as offline,
        quantize as quantize,
        quantized_linear as quantized_linear,
        ring as ring,
        rope as rope,
        rope_backward as rope_backward,
        shuffle as shuffle,
    )

_MODULES = (
    "activation adaln adaln_backward attention attention_backward attention_hopper attention_merge confidence cpu "
    "experts grouped offline quantize quantized_linear ring rope rope_backward shuffle"
)
__getattr__, __dir__, __all__ = exports(__name__, {name: name for name in _MODULES.split()})
