"""What a patch is made of: methods to replace, and what each replacement assumes of its module."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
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
    """

    name: str
    classes: tuple[type[nn.Module], ...]
    run: Callable[..., Any]
    method: str = "forward"
    reads: tuple[str, ...] = ()
    children: tuple[str, ...] | None = None
    optional_children: tuple[str, ...] = ()
    required: bool = True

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


class Call(Replacement):
    """A step in its place on one module, with a count of the calls that it left to the original code."""

    def __init__(self, module: nn.Module, step: Step) -> None:
        super().__init__(module, step.method)
        self.step = step
        self.fallbacks: Counter[str] = Counter()

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.step.run(self, *args, **kwargs)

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
    """The patch for one class of model.

    Attributes:
        steps: the model must hold at least one module for each that is required.
        miniature: builds a tiny model of the class, and a function that runs all the steps on it. Signatures cannot
            show that a library has changed a formula; comparing this model before and after patching can.
    """

    steps: tuple[Step, ...]
    miniature: Callable[[], tuple[nn.Module, Callable[[], Tensor]]]
