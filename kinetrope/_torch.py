"""The private names of torch that the package reads. A torch release that moves one breaks only this file."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])

dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
# SDPA's fused CPU kernel, with the log-sum-exp that the public function drops.
cpu_flash_attention: Callable[..., tuple[Tensor, Tensor]] = torch._scaled_dot_product_flash_attention_for_cpu
in_func_transform = torch._C._are_functorch_transforms_active


def has_tangent(tensors: tuple[Any, ...]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def untraced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def constant(function: Function) -> Function:
    """Runs once for each set of arguments, and is never traced."""
    cached = cache(function)

    @wraps(function)  # torch.compile would trace through the cache itself
    def wrapper(*arguments: Any) -> Any:
        return cached(*arguments)

    return cast(Function, untraced(wrapper))
