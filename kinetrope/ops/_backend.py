"""Choosing between the kernels and their PyTorch twins."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from kinetrope.ops._checks import check_choice

BACKENDS = ("auto", "triton", "torch")
TRITON_INSTALLED = find_spec("triton") is not None

_DEFAULT = os.environ.get("KINETROPE_BACKEND", "").strip().lower() or "auto"
check_choice("KINETROPE_BACKEND", _DEFAULT, BACKENDS)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = _DEFAULT


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run ops on this backend, in this thread, until the block ends.

    - `"auto"`: the kernels on a GPU, the PyTorch twins elsewhere.
    - `"triton"`: always the kernels, through Triton's interpreter for CPU tensors. It never falls back.
    - `"torch"`: always the twins.

    The environment variable `KINETROPE_BACKEND` sets the default, which is otherwise `"auto"`.
    """
    check_choice("backend", name, BACKENDS)
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


def uses_kernels(x: object) -> bool:
    """Whether an op whose first argument is x runs its kernel."""
    if not isinstance(x, Tensor):
        return False
    if choice.name != "auto":
        return choice.name == "triton"
    if not (x.is_cuda and TRITON_INSTALLED) or x.dtype is torch.float64:
        return False
    return (_is_supported if torch.compiler.is_compiling() else _is_supported_cached)(x.device.index)


def explain(device: torch.device) -> tuple[bool, str]:
    """Whether ops run their kernels on this device, and why."""
    if choice.name != "auto":
        reason = f"the backend is {choice.name}"
    elif device.type != "cuda":
        reason = "auto runs the kernels only on a GPU"
    elif not TRITON_INSTALLED:
        reason = "Triton is not installed: pip install triton"
    else:
        reason = "auto, on a GPU" if _is_supported(device.index) else "Triton needs sm_80 or later"
    return uses_kernels(torch.empty(0, dtype=torch.float32, device=device)), reason


def _is_supported(gpu: int) -> bool:
    return torch.cuda.get_device_capability(gpu)[0] >= 8  # Triton's own floor


_is_supported_cached = cache(_is_supported)
