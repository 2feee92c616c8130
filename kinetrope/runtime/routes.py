"""The ways that an op can run, what each needs of the machine and of a call, and the one place that chooses one.

An op has an ordered list of *routes*: our kernels, other libraries', and its twin in plain PyTorch. The twin serves
every call, so a route that comes after it is taken only by name, or where it has been measured to be faster.
"""

import os
import shutil
import sys
import sysconfig
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope._tensors import without_autocast
from kinetrope.runtime import tuning_file
from kinetrope.runtime.context import CPU, CPU_DECODE, TRITON, TRITON_LOCK, TWIN, context
from kinetrope.runtime.launch import Plan

Reason = Callable[[Any], str | None]  # takes a call

TRITON_INSTALLED = find_spec("triton") is not None


class Watcher(Enum):
    """What needs to see a call, besides its caller. The value completes the sentence "the call ..."."""

    AUTOGRAD = "needs gradients"
    COMPILER = "is being compiled"
    TRACER = "is being traced or exported"
    SUBCLASS = "has a tensor subclass"
    TRANSFORM = "is under torch.func or forward-mode differentiation"


class Refusal(ValueError):
    """A forced route cannot serve a call."""


class Obstacle(NamedTuple):
    why: str
    error: type[Exception] = Refusal  # if the route is forced


class Request(NamedTuple):
    """What a route is asked to serve."""

    call: Any
    x: Tensor  # the call's first tensor
    watchers: Sequence[Watcher]


def no_reason(call: Any) -> None:
    return None


@dataclass(frozen=True)
class Route:
    """One way to run an op. The reasons that it gives must not hold a size, which torch.compile may not know.

    Attributes:
        planner: takes a call, and returns a function that runs such calls.
        obstacle: why it cannot serve a request, if it cannot.
        drawback: why it is not the default for a request that it can serve.
        opaque: torch sees it as one operator of ours, with our backward, and not as the PyTorch code that it runs.
    """

    name: str
    description: str
    planner: Callable[[Any], Plan]
    obstacle: Callable[[Request], Obstacle | None] = no_reason
    drawback: Callable[[Request], str | None] = no_reason
    opaque: bool = False


class Chosen(NamedTuple):
    route: Route
    why: str


# Takes a request and the card's processors. The calls that share a key are ranked together.
RankingKey = Callable[[Request, int], str]


def choose(routes: Sequence[Route], request: Request, key: RankingKey | None = None) -> Chosen:
    if (forced := find(routes, context.backend)) is not None:
        require(forced, request)
        if forced.name == CPU and Watcher.AUTOGRAD in request.watchers:
            return Chosen(twin_of(routes), "the CPU kernels have no backward")
        return Chosen(forced, f"the backend is {context.backend}")
    for watcher in request.watchers:
        if watcher in (Watcher.SUBCLASS, Watcher.TRANSFORM):
            return Chosen(twin_of(routes), f"the call {watcher.value}")
    # An exported graph may run on another card.
    device = request.x.device
    if key is None or _torch.is_exporting() or not (processors := tuning_file.ranked_processors(device)):
        return default(routes, request)
    kind = key(request, processors)
    rejected = tuning_file.rejected(device, kind)
    for name in tuning_file.fastest_first(device, kind):
        if name not in rejected and (route := find(routes, name)) is not None and route.obstacle(request) is None:
            return Chosen(route, "it was measured to be the fastest that serves such calls")
    return default(routes, request, rejected)


def default(routes: Sequence[Route], request: Request, rejected: Sequence[str] = ()) -> Chosen:
    """What `auto` takes for a call that has not been measured."""
    passed_over: list[str] = []
    for route in routes:
        if (why := "tune rejected it" if route.name in rejected else route.drawback(request)) is None:
            if (obstacle := route.obstacle(request)) is None:
                return Chosen(route, "; ".join(passed_over) or "it is the op's first route")
            why = obstacle.why
        passed_over.append(f"not {route.name}, as {why}")
    raise AssertionError("the twin serves every call")


def require(route: Route, request: Request) -> None:
    if (obstacle := route.obstacle(request)) is not None:
        raise obstacle.error(f"the {route.name} backend cannot run this call: {obstacle.why}")


def find(routes: Sequence[Route], name: str) -> Route | None:
    return {route.name: route for route in routes}.get(name)


def twin_of(routes: Sequence[Route]) -> Route:
    return {route.name: route for route in routes}[TWIN]


def kernel_planner(name: str) -> Callable[[Any], Plan]:
    """The function of this name, such as "forward:plan_rope", in the folder that defines the call. Triton and Numba
    are imported only once it is needed."""
    return lambda call: resolve_name(f"{type(call).__module__.rpartition('.')[0]}.{name}")(call)


def own_routes(twin: Plan, triton: str, cpu: str | None = None) -> tuple[Route, ...]:
    """Our kernels, by their planners' names, and then the twin."""
    return triton_route(triton), *([] if cpu is None else [cpu_route(cpu)]), twin_route(twin)


def triton_route(planner: str, drawback: Reason = no_reason) -> Route:
    def all_drawbacks(request: Request) -> str | None:
        if not request.x.is_cuda:
            return "the tensors are not on a GPU"
        return _old_card(request.x.device) or drawback(request.call)

    return Route(TRITON, "kernel", kernel_planner(planner), triton_obstacle, all_drawbacks, opaque=True)


def cpu_route(planner: str) -> Route:
    return Route(CPU, "CPU kernel", kernel_planner(planner), _cpu_obstacle, _cpu_drawback, opaque=True)


def cpu_decode_route(planner: str, obstacle: Reason = no_reason, drawback: Reason = no_reason) -> Route:
    """A CPU kernel that beats torch's only on few rows, so that `backend("cpu")` must not force it."""
    return _limited(replace(cpu_route(planner), name=CPU_DECODE), obstacle, drawback, differentiable=False)


def twin_route(twin: Plan) -> Route:
    return Route(TWIN, "twin", _in_pytorch(twin))


def library_route(
    name: str,
    description: str,
    run: Plan,
    obstacle: Reason,
    drawback: Reason = no_reason,
    *,
    differentiable: bool = False,
    opaque: bool = False,
) -> Route:
    """Another library's kernel. One that is `opaque` has our backward."""
    route = Route(name, description, _in_pytorch(run), opaque=opaque)
    return _limited(route, obstacle, drawback, differentiable or opaque)


def _limited(route: Route, obstacle: Reason, drawback: Reason, differentiable: bool) -> Route:
    """The route, for some calls only. Its own obstacle comes last, since that may import a compiler."""

    def all_obstacles(request: Request) -> Obstacle | None:
        if Watcher.AUTOGRAD in request.watchers and not differentiable:
            return Obstacle("it has no backward, and the call needs gradients")
        if route.opaque and (found := _operator_obstacle(request)) is not None:
            return found
        return route.obstacle(request) if (why := obstacle(request.call)) is None else Obstacle(why)

    def all_drawbacks(request: Request) -> str | None:
        return route.drawback(request) or drawback(request.call)

    return replace(route, obstacle=all_obstacles, drawback=all_drawbacks)


def _in_pytorch(function: Plan) -> Callable[[Any], Plan]:
    def run(call: Any) -> list[torch.Tensor]:
        with without_autocast(getattr(call, call.__match_args__[0])):  # every call begins with a tensor
            return function(call)

    return lambda call: run


def _operator_obstacle(request: Request) -> Obstacle | None:
    if request.x.dtype is torch.float64:
        return Obstacle("no kernel takes float64, which backend('torch') does", TypeError)
    if Watcher.TRANSFORM in request.watchers:
        why = "the kernels have no forward-mode derivative, and no rule for torch.func: use backend('auto') or 'torch'"
        return Obstacle(why, NotImplementedError)
    return None


def triton_obstacle(request: Request) -> Obstacle | None:
    if not TRITON_INSTALLED:
        return Obstacle("it needs Triton 3.6 or later, which runs on Linux: pip install triton", ImportError)
    if request.x.is_cuda and (why := _launcher_obstacle()):
        return Obstacle(why, ImportError)
    return _operator_obstacle(request)


def _cpu_obstacle(request: Request) -> Obstacle | None:
    if not (request.x.is_cpu or request.x.is_meta):
        return Obstacle("it runs on CPU tensors")
    return _operator_obstacle(request) or (None if (why := numba_obstacle()) is None else Obstacle(why, ImportError))


def _cpu_drawback(request: Request) -> str | None:
    if not request.x.is_cpu:
        return "the tensors are not on a CPU"
    for watcher in request.watchers:
        # The CPU kernels have no backward, and an exported graph should run without this package.
        if watcher is not Watcher.COMPILER:
            return f"the call {watcher.value}"
    return None


@_torch.untraced
def _old_card(device: torch.device) -> str | None:
    return "Triton needs sm_80 or later" if torch.cuda.get_device_capability(device)[0] < 8 else None


@_torch.constant
def _launcher_obstacle() -> str | None:
    if obstacle := _why_no_launcher():
        warnings.warn(
            f"Kinetrope's GPU kernels cannot run, so plain PyTorch takes their place: {obstacle}", stacklevel=1
        )
    return obstacle


def _why_no_launcher() -> str | None:
    """Triton builds its launcher from C source when it first runs, which a slim image cannot do."""
    try:
        with TRITON_LOCK:
            driver = import_module("triton.runtime").driver.active
    except Exception as error:  # whatever the compiler, the linker or the loader made of it
        return _missing_tool() or f"Triton cannot build its launcher ({type(error).__name__}: {str(error)[:200]})"
    # It may have come from the cache. That is enough, unless this Triton builds another for each kernel.
    return _missing_tool() if hasattr(sys.modules[type(driver).__module__], "make_launcher") else None


def _missing_tool() -> str | None:
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler: install gcc or clang, or name one in CC"
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "Triton needs Python.h: install Python's development package, such as python3-dev"
    return None


@_torch.constant
def numba_obstacle() -> str | None:
    """Why the CPU kernels cannot run, if they cannot."""
    if find_spec("numba") is None:
        return 'Numba is not installed: pip install ".[cpu]" in a clone, or pip install numba'
    try:
        import_module("kinetrope.runtime.cpu.launch").check_usable()
    except (ImportError, OSError) as error:
        warnings.warn(f"Kinetrope's CPU kernels cannot run, so plain PyTorch takes their place: {error}", stacklevel=1)
        return str(error)
    return None
