"""Seeing, or standing in for, the calls of the public ops, with the arguments that their callers gave."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast

from torch.compiler import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])
Hook = Callable[..., Any]  # takes the op's name, the op, and then its arguments

OPS: dict[str, Callable[..., Any]] = {}


class _Active(threading.local):
    hooks: tuple[Hook, ...] = ()


_active = _Active()


def public(function: Function) -> Function:
    name = function.__qualname__.replace("RingKV.", "ring_")

    def op(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not _active.hooks:
            return function(*args, **kwargs)
        run: Callable[..., Any] = function
        for hook in _active.hooks:
            run = partial(hook, name, run)
        with _only(()):  # an op that is made of others is one call
            return run(*args, **kwargs)

    op.__code__ = op.__code__.replace(co_name=name)  # torch.compile limits its graphs for each code object
    OPS[name] = wraps(function)(op)
    return cast(Function, op)


def is_intercepted() -> bool:
    return not is_compiling() and bool(_active.hooks)


@contextmanager
def intercepting(hook: Hook) -> Iterator[None]:
    """In this thread, and outside compiled code."""
    with _only((*_active.hooks, hook)):
        yield


@contextmanager
def _only(hooks: tuple[Hook, ...]) -> Iterator[None]:
    outer, _active.hooks = _active.hooks, hooks
    try:
        yield
    finally:
        _active.hooks = outer
