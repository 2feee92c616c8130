"""The one place that chooses how an op runs.

An op has an ordered list of *routes*: our kernels, other libraries', and its twin in plain PyTorch. The twin serves
every call, so a route that comes after it is taken only by name, or where it has been measured to be faster.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from torch import Tensor

from kinetrope import _torch
from kinetrope.runtime import rankings
from kinetrope.runtime.context import CPU, TWIN, context
from kinetrope.runtime.launch import Plan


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
    if key is None or _torch.is_exporting() or not (processors := rankings.ranked_processors(device)):
        return default(routes, request)
    kind = key(request, processors)
    rejected = rankings.rejected(device, kind)
    for name in rankings.fastest_first(device, kind):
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
    for route in routes:
        if route.name == name:
            return route
    return None


def twin_of(routes: Sequence[Route]) -> Route:
    twin = find(routes, TWIN)
    assert twin is not None
    return twin
