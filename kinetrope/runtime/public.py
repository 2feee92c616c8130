"""The public ops by name, so that a tool can see their calls, or stand in for them."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from torch.compiler import is_compiling

from kinetrope.runtime.context import changed, context, hooked

Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}


class PublicOp(NamedTuple):
    """The event of a call outside compiled code. The function that comes of it takes the caller's own arguments."""

    name: str


def public(function: Function) -> Function:
    name = function.__qualname__.replace("RingKV.", "ring_")

    def op(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not context.hooks.get(PublicOp):
            return function(*args, **kwargs)
        run = hooked(PublicOp(name), function)
        with changed(hooks=context.hooks | {PublicOp: ()}):  # an op that is made of others is one call
            return run(*args, **kwargs)

    op.__code__ = op.__code__.replace(co_name=name)  # torch.compile limits its graphs for each code object
    OPS[name] = wraps(function)(op)
    return cast(Function, op)


def is_intercepted() -> bool:
    return not is_compiling() and bool(context.hooks.get(PublicOp))
