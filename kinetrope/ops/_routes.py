"""The one place that chooses how an op runs: a Triton kernel, a CPU kernel, a library's kernel, or its twin."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope._checks import check_choice
from kinetrope.kernels.runtime import toolchain, tuning
from kinetrope.kernels.runtime.launch import Plan, current_target
from kinetrope.kernels.runtime.targets import Target

BACKENDS = ("auto", "triton", "cpu", "torch")
TRITON, CPU, VENDOR, TWIN = "triton", "cpu", "vendor", "twin"

_DEFAULT = os.environ.get("KINETROPE_BACKEND", "").strip().lower() or "auto"
check_choice("KINETROPE_BACKEND", _DEFAULT, BACKENDS)


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = _DEFAULT


choice = _Choice()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run ops on this backend, in this thread, until the block ends.

    - `"auto"`: the fastest route that can serve each call.
    - `"triton"`: always the Triton kernels, through Triton's interpreter for CPU tensors.
    - `"cpu"`: always the CPU kernels, for the ops that have them. Attention and products are left to torch, and
      so are calls that need gradients.
    - `"torch"`: always the plain PyTorch twins.

    A forced kernel never falls back. The environment variable `KINETROPE_BACKEND` sets the default, which is
    otherwise `"auto"`.
    """
    check_choice("backend", name, BACKENDS)
    previous, choice.name = choice.name, name
    try:
        yield
    finally:
        choice.name = previous


class Watcher(Enum):
    """What needs to see a call, besides its caller. The value completes the sentence "the call ..."."""

    AUTOGRAD = "needs gradients"
    COMPILER = "is being compiled"
    TRACER = "is being traced or exported"
    SUBCLASS = "has a tensor subclass"
    TRANSFORM = "is under torch.func or forward-mode differentiation"


@dataclass(frozen=True)
class Vendor:
    """A library's kernel, under our planning. `auto` prefers it wherever it serves."""

    name: str
    serves: Callable[[Any], bool]
    run: Plan
    differentiable: bool = False


@dataclass(frozen=True)
class Routes:
    """What an op has. Its kernels come as functions that return the planner, so that imports wait until needed."""

    twin: Plan | None
    triton: Callable[[], Callable[[Any], Plan]]
    cpu: Callable[[], Callable[[Any], Plan]] | None = None
    vendor: Vendor | None = None
    tuned: tuple[Vendor, ...] = ()  # attention kernels that a GPU's tuning file may prefer to ours


class Route(NamedTuple):
    name: str
    why: str
    vendor: Vendor | None = None


def choose(routes: Routes, call: Any, x: Tensor, watchers: Sequence[Watcher]) -> Route:
    """x is the call's first tensor. A forced kernel that cannot serve raises."""
    forced = f"the backend is {choice.name}"
    if choice.name == "torch":
        return Route(TWIN, forced)
    if choice.name == "triton" or (choice.name == "cpu" and routes.cpu is not None):
        check_forced(choice.name, x, watchers)
        if choice.name == "cpu" and Watcher.AUTOGRAD in watchers:
            return Route(TWIN, "the CPU kernels have no backward")
        return Route(choice.name, forced)

    for watcher in watchers:
        if watcher in (Watcher.SUBCLASS, Watcher.TRANSFORM):
            return Route(TWIN, f"the call {watcher.value}")
    vendor = routes.vendor
    if vendor is not None and (vendor.differentiable or Watcher.AUTOGRAD not in watchers) and vendor.serves(call):
        return Route(VENDOR, vendor.name, vendor)
    if x.dtype is torch.float64:
        return Route(TWIN, "no kernel takes float64")
    if x.is_cuda and choice.name == "auto":
        if (obstacle := triton_obstacle(x.device.index)) is not None:
            return Route(TWIN, obstacle)
        library = None if watchers else tuned_library(routes, call, current_target(x.device))
        if library is not None:
            return Route(VENDOR, f"tuning found the kernel of {library.name} faster", library)
        return Route(TRITON, "the tensors are on a GPU")
    if not x.is_cpu or routes.cpu is None:
        return Route(TWIN, "it has no kernel for this device")
    for watcher in watchers:
        # The CPU kernels have no backward, and an exported graph should run without this package.
        if watcher is not Watcher.COMPILER:
            return Route(TWIN, f"the call {watcher.value}")
    obstacle = numba_obstacle()
    return Route(CPU, "the tensors are on a CPU") if obstacle is None else Route(TWIN, obstacle)


def tuned_library(routes: Routes, call: Any, target: Target) -> Vendor | None:
    serving = {library.name: library for library in routes.tuned if library.serves(call)}
    return serving.get(tuning.attention_route(call, target, list(serving))) if serving else None


def check_forced(name: str, x: Tensor, watchers: Sequence[Watcher] = ()) -> None:
    if name == TRITON and not TRITON_INSTALLED:
        raise ImportError("the triton backend needs Triton 3.6 or later, which runs on Linux: pip install triton")
    if name == TRITON and x.is_cuda and (obstacle := _launcher_obstacle()):
        raise ImportError(f"the triton backend cannot run: {obstacle}")
    if name == CPU and (obstacle := numba_obstacle()):
        raise ImportError(f"the cpu backend cannot run: {obstacle}")
    if name == CPU and not (x.is_cpu or x.is_meta):
        raise ValueError(f"the cpu backend runs on CPU tensors, got tensors on {x.device}")
    if x.dtype is torch.float64:
        raise TypeError(f"the {name} backend takes float32, float16 and bfloat16, got float64: use backend('torch')")
    if Watcher.TRANSFORM in watchers:
        raise NotImplementedError(
            "the kernels have no forward-mode derivative, and no rule for torch.func: use backend('auto') or 'torch'"
        )


TRITON_INSTALLED = find_spec("triton") is not None


@_torch.constant
def triton_obstacle(gpu: int) -> str | None:
    """Why the Triton kernels cannot run on this GPU, if they cannot."""
    if not TRITON_INSTALLED:
        return "Triton is not installed: pip install triton"
    if torch.cuda.get_device_capability(gpu)[0] < 8:
        return "Triton needs sm_80 or later"
    if obstacle := _launcher_obstacle():
        warnings.warn(
            f"Kinetrope's GPU kernels cannot run, so plain PyTorch takes their place: {obstacle}", stacklevel=1
        )
    return obstacle


@_torch.untraced
def _launcher_obstacle() -> str | None:
    return toolchain.launcher_obstacle()


@_torch.constant
def numba_obstacle() -> str | None:
    """Why the CPU kernels cannot run, if they cannot."""
    if find_spec("numba") is None:
        return 'Numba is not installed: pip install ".[cpu]" in a clone, or pip install numba'
    try:
        import_module("kinetrope.kernels.cpu.launch").check_usable()
    except (ImportError, OSError) as error:
        warnings.warn(f"Kinetrope's CPU kernels cannot run, so plain PyTorch takes their place: {error}", stacklevel=1)
        return str(error)
    return None
