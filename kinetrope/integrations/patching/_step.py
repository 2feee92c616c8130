"""What a patch is made of: methods to replace, and what each replacement assumes of its module."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope.integrations._methods import Replacement


class PatchError(ValueError):
    """The model is unknown, or is not built as its patch assumes. Nothing was changed."""


@dataclass(frozen=True)
class Step:
    """One method of one kind of module, written with the ops.

    Attributes:
        name: what the summary calls it.
        classes: the modules that it applies to.
        run: takes a `Call` in the place of `self`, and then the method's own parameters, by their own names.
        reads: the attributes that `run` needs.
        children: every submodule that the method may have, where another would change its maths.
        optional_children: those that only some configurations have.
        required: whether a model without any such module is refused.
        obstacle: says why a module, as it is now, must run its original code, whatever the arguments.
        context: finds in the whole model what `run` needs beyond its module.
    """

    name: str
    classes: tuple[type[nn.Module], ...]
    run: Callable[..., Any]
    method: str = "forward"
    reads: tuple[str, ...] = ()
    children: tuple[str, ...] | None = None
    optional_children: tuple[str, ...] = ()
    required: bool = True
    obstacle: Callable[[Any], str | None] | None = None
    context: Callable[[nn.Module], Any] | None = None
    is_users: bool = False

    def replaced_code(self, module: nn.Module) -> list[Callable[..., Any]]:
        """The functions that no longer run."""
        return [] if self.is_users else [getattr(type(module), self.method)]

    def mismatch(self, module: nn.Module) -> str | None:
        """How `module` differs from what `run` was written for, if it does."""
        if missing := [
            name for name in (self.method, *self.reads, *(self.children or ())) if not hasattr(module, name)
        ]:
            return f"it has no {', '.join(missing)}"
        if self.children is not None:
            # torch's parametrizations act when a weight is read, so they still apply.
            known = {*self.children, *self.optional_children, "parametrizations"}
            if extra := sorted(_torch.child_slots(module).keys() - known):
                return f"it has an unexpected {', '.join(extra)}"
        method = getattr(type(module), self.method)
        if not any(method is getattr(cls, self.method, None) for cls in self.classes):
            return f"its class overrides {self.method}"
        found, expected = (list(inspect.signature(function).parameters)[1:] for function in (method, self.run))
        if found != expected:
            return f"its {self.method} takes ({', '.join(found)}), expected ({', '.join(expected)})"
        return None


# The helpers that replaced code calls, by their module and name, as they were when a patch was last checked.
_HELPERS: dict[tuple[str, str], object] = {}
CALLED_BY_NAME = "dispatch_attention_fn"  # the one that steps call as the original does, so that it may be swapped


@_torch.untraced
def _swapped(helpers: tuple[tuple[str, str], ...]) -> str | None:
    for place in helpers:
        current = getattr(sys.modules[place[0]], place[1], None)
        if _HELPERS.setdefault(place, current) is not current:
            return f"{place[1]} was replaced"
    return None


@contextmanager
def keeping_helpers() -> Iterator[None]:
    """For a trial patch, which must not make patched models accept a swapped helper."""
    before = dict(_HELPERS)
    try:
        yield
    finally:
        _HELPERS.update(before)


class Call(Replacement):
    """A step in its place on one module, with a count of the calls that it left to the original code."""

    context: Any = None
    _helpers: tuple[tuple[str, str], ...] = ()

    def __init__(self, module: nn.Module, step: Step) -> None:
        super().__init__(module, step.method)
        self.step = step
        self.fallbacks: Counter[str] = Counter()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        obstacle = self.step.obstacle
        if reason := (self._helpers and _swapped(self._helpers)) or (obstacle is not None and obstacle(self.module)):
            return self.fall_back(reason, *args, **kwargs)
        return self.step.run(self, *args, **kwargs)

    def settle_in(self, root: nn.Module) -> None:
        """Other tools swap a library's functions for their own. The original code would see that, so this must too."""
        if self.step.context is not None and (context := self.step.context(root)) is not None:
            self.context = context
        found = {
            (code.__globals__["__name__"], name): code.__globals__[name]
            for code in map(inspect.unwrap, self.step.replaced_code(self.module))
            for name in (code.__code__.co_names if isinstance(code, FunctionType) else ())
            if inspect.isroutine(code.__globals__.get(name)) or isinstance(code.__globals__.get(name), nn.Module)
            if name != CALLED_BY_NAME
        }
        _HELPERS.update(found)
        self._helpers = tuple(found)

    def count(self, reason: str) -> None:
        """Note that this call leaves work to the original code."""
        # torch.compile would guard on the count, and so compile again for every call.
        if not torch.compiler.is_compiling():
            self.fallbacks[reason] += 1

    def fall_back(self, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        self.count(reason)
        return self.original(*args, **kwargs)


@dataclass(frozen=True)
class Family:
    """The patch for one class of model or block.

    Attributes:
        steps: the model must hold at least one module for each that is required.
        miniature: builds a tiny model of the class, and a function that runs all the steps on it. Signatures cannot
            show that a library has changed a formula; comparing this model before and after patching can.
        sample: for a block, gives one of the `Sizes` asked for, and its arguments.
    """

    steps: tuple[Step, ...]
    miniature: Callable[[], tuple[nn.Module, Callable[[], Tensor]]] | None
    sample: Callable[[Any], tuple[nn.Module, dict[str, Any]]] | None = None

    def for_a_block(self, sample: Callable[[Any], tuple[nn.Module, dict[str, Any]]]) -> "Family":
        """A block holds only some of what its model does."""
        return replace(self, sample=sample, steps=tuple(replace(step, required=False) for step in self.steps))


def library_of(cls: type) -> Any:
    """The module that defines this class."""
    return sys.modules[cls.__module__]
