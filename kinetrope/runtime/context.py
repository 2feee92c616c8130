"""What holds for one thread's calls: the backend, the target, and the hooks of the tools that watch.

A *hook* takes an *event* and what would come of it, and returns what is to come of it instead. A `PublicOp` has a
function, a `Routing` a plan, a `TileChoice` a tile, and a `Launch` a runner.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from kinetrope import _torch
from kinetrope._checks import check_choice
from kinetrope.runtime.targets import Target, target_of

AUTO, TRITON, HOPPER, CPU, CPU_DECODE, TWIN = "auto", "triton", "hopper", "cpu", "cpu-decode", "torch"
LIBRARIES = ("sdpa", "cudnn", "varlen", "flash-attn", "grouped-mm", "scaled-mm", "int-mm", "cublas")
BACKENDS = (AUTO, TRITON, HOPPER, CPU, TWIN, CPU_DECODE, *LIBRARIES)

_DEFAULT = os.environ.get("KINETROPE_BACKEND", "").strip().lower() or AUTO
check_choice("KINETROPE_BACKEND", _DEFAULT, BACKENDS)

Event = TypeVar("Event")
Outcome = TypeVar("Outcome")

# Interpreting rebinds names in triton.language, so nothing may compile meanwhile.
TRITON_LOCK = threading.RLock()

_PLANS: dict[Hashable, Any] = {}  # of all the threads in which no tool watches


class _Context(threading.local):
    def __init__(self) -> None:
        self.backend = _DEFAULT
        self.target: Target | None = None
        self.hooks: dict[type, tuple[Callable[[Any, Any], Any], ...]] = {}
        self.plans = _PLANS


context = _Context()


@contextmanager
def changed(**values: Any) -> Iterator[None]:
    """These attributes of the context, until the block ends."""
    before = {name: getattr(context, name) for name in values}
    for name, value in values.items():
        setattr(context, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(context, name, value)


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run ops on this backend, in this thread, until the block ends.

    - `"auto"`: for each call, the route that was measured fastest on this card, or else the first that suits it.
    - `"triton"`: the general Triton kernels, through Triton's interpreter for CPU tensors.
    - `"hopper"`: the attention kernel for sm_90.
    - `"cpu"`: the CPU kernels. They have no backward, so a call that needs gradients takes the twin.
    - `"torch"`: the plain PyTorch twins.
    - `"cpu-decode"`: the CPU kernels for one token's attention, and for experts with few rows each.
    - `"sdpa"`, `"cudnn"`, `"varlen"`, `"flash-attn"`, `"grouped-mm"`, `"scaled-mm"`, `"int-mm"` or `"cublas"`: that
      kernel of another library.

    An op that has the route never falls back from it, and one that has not chooses as under `"auto"`. The environment
    variable `KINETROPE_BACKEND` sets the default, which is otherwise `"auto"`.
    """
    check_choice("backend", name, BACKENDS)
    with changed(backend=name):
        yield


@contextmanager
def replanning(**values: Any) -> Iterator[None]:
    """`changed`, for whatever a plan depends on."""
    # With its own threads, autograd would launch a GPU's backward kernels outside this context.
    with changed(plans={}, **values), torch.autograd.set_multithreading_enabled(False):
        yield


@contextmanager
def targeting(target: Target | None) -> Iterator[None]:
    """Tile the kernels for this architecture, whatever the device."""
    with replanning(target=target or context.target):
        yield


@contextmanager
def watching(kind: type[Event], hook: Callable[[Event, Any], Any]) -> Iterator[None]:
    """Pass each event of this kind through `hook`, before any hooks that were there already."""
    with replanning(hooks=context.hooks | {kind: (hook, *context.hooks.get(kind, ()))}):
        yield


def hooked(event: object, outcome: Outcome) -> Outcome:
    for hook in context.hooks.get(type(event), ()):
        outcome = hook(event, outcome)
    return outcome


def current_target(device: torch.device) -> Target:
    return context.target or target_of(device)


@_torch.untraced
def architecture(device: torch.device) -> str:
    return current_target(device).name
