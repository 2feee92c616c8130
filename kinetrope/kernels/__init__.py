"""The Triton kernels and their launchers. Private: use them through `kinetrope.ops`.

A kernel module holds device code and a `plan_*` function. A planner looks only at its tensors' shapes, strides
and dtypes, and returns a function that allocates and launches, so the arithmetic on sizes is done once per shape.

Kernel modules load on first use. `runtime/` works where Triton is not installed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
