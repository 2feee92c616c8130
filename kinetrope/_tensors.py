"""What plain PyTorch code must ask of a tensor, or do to it, to stand in for a kernel."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from kinetrope import _torch


def is_readable(tensor: Tensor) -> bool:
    """Whether its values can be read at no cost: no wait for a GPU, and no graph that would break or keep them."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    return not (_torch.dispatch_modes() or _torch.is_jit_tracing() or _torch.in_func_transform())


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph records what runs there. Its replay runs no Python, and keeps nothing alive."""
    return device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()


def widened(x: Tensor) -> Tensor:
    """x in the dtype that ops compute in."""
    return x.float() if x.dtype.itemsize == 2 else x


def needs_gradients(*tensors: Any) -> bool:
    """Whether autograd records what is made from these. Any that is no tensor is ignored."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)


def may_overwrite(*tensors: Tensor | None) -> bool:
    """Whether a twin may work in place on what it has made from these. On a CPU, fresh memory costs more than the
    arithmetic, but autograd needs the old values, and under `torch.vmap` a result can outgrow its first operand."""
    return not (_torch.in_func_transform() or needs_gradients(*tensors))


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """For plain PyTorch that must round as the kernels do, which know nothing of autocast."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def realigned(x: Tensor) -> Tensor:
    """x, or a copy of it, with rows that start on 16-byte boundaries, as torch's GPU kernels assume."""
    steps = x.stride()[:-1] if torch.compiler.is_compiling() else (x.storage_offset(), *x.stride()[:-1])
    if x.stride(-1) == 1 and not any(step * x.itemsize % 16 for step in steps):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def product_dtype(x: Tensor, usual: torch.dtype) -> torch.dtype:
    """That of a product of torch's on x's device: autocast's, if that is on."""
    device = x.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device) and usual is not torch.float64
    return torch.get_autocast_dtype(device) if is_cast else usual
