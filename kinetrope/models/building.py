"""Giving a module that was laid out on the meta device its memory and random weights."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kinetrope._checks import FLOATS, check_choice
from kinetrope.models.quantized import eight_bits_of, fill, named_weights
from kinetrope.ops import Quantized

Device = torch.device | str | None


def placement(device: Device, dtype: torch.dtype | None, quant: str | None = None) -> tuple[torch.device, torch.dtype]:
    """By default torch's device, and bfloat16 on a GPU but torch's dtype elsewhere. They must suit `quant`."""
    check_choice("dtype", dtype, (None, *FLOATS))
    try:
        device = torch.get_default_device() if device is None else torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be a name such as 'cpu', 'cuda' or 'cuda:1', got {device!r}") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch finds no GPU: pass device='cpu'")
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.get_default_dtype())
    eight_bits_of(quant, device, dtype)
    return device, dtype


def check_fits(what: str, size: int, device: torch.device) -> None:
    """Linux grants more memory than it has, and kills the process once it is used. This refuses first."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif device.type == "cpu" and sys.platform == "linux":
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:
        return
    if size > total:
        raise ValueError(f"{what} would take {size / 2**30:,.1f} GiB, and {device} has {total / 2**30:,.1f} GiB in all")


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """For random weights that depend on `seed` alone. Afterwards torch's generator goes on where it was."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def randomise(module: nn.Module, device: Device, dtype: torch.dtype | None) -> None:
    """Matrices and kernels keep the variance of their input; all else is small. The model is never held wider."""
    device, dtype = placement(device, dtype)
    check_fits("the weights", sum(tensor.nbytes for tensor in module.to(dtype).state_dict().values()), device)
    module.to_empty(device=device).requires_grad_(False).eval()
    for name, weight in named_weights(module).items():
        if isinstance(weight, Quantized) or name.endswith("weight"):
            draw_matrix(weight)
        else:
            weight.uniform_(-0.25, 0.25)


def draw_matrix(weight: Tensor | Quantized) -> None:
    bound = math.sqrt(3 / math.prod(weight.shape[1:]))
    if isinstance(weight, Tensor):
        weight.uniform_(-bound, bound)
    elif not weight.values.is_meta:
        fill(weight, torch.empty_like(weight.values, dtype=torch.float32).uniform_(-bound, bound))
