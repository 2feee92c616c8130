"""What a patch is made of: methods to replace, and what each replacement assumes of its module."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope.integrations._methods import OURS, Replacement
from kinetrope.integrations._stock_code import StockCode, stock_code

PATCH = f"{OURS}_patch"  # the attribute in which a module holds its `PatchedMethod`


class PatchError(ValueError):
    """The model is unknown, or is not built as its patch assumes. Nothing was changed."""


@dataclass(frozen=True)
class Step:
    """One method of one kind of module, written with the ops.

    Attributes:
        name: what the summary calls it.
        cls: the modules that it applies to.
        run: takes the module, and then the method's own parameters, by their own names. It returns the method's
            result, or else a `Decline`.
        reads: the attributes that `run` needs.
        children: every submodule that the method may have, where another would change its maths.
        optional_children: those that only some configurations have.
        required: whether a model without any such module is refused.
        obstacle: says why a module, as it is now, must run its original code, whatever the arguments.
        context: finds in the whole model what `run` needs beyond its module.
        processors: diffusers' stock attention processors, whose code it also replaces. They keep their settings.
        calls_original: whether `run` does, so that no code is skipped.
        is_pre_hook: whether `run` is only a forward pre-hook.
        checked_against: for a user's step, the code with which it was compared.
    """

    name: str
    cls: type[nn.Module]
    run: Callable[..., Any]
    method: str = "forward"
    reads: tuple[str, ...] = ()
    children: tuple[str, ...] | None = None
    optional_children: tuple[str, ...] = ()
    required: bool = True
    obstacle: Callable[[Any], str | None] | None = None
    context: Callable[[nn.Module], Any] | None = None
    processors: tuple[type, ...] = ()
    calls_original: bool = False
    is_pre_hook: bool = False
    checked_against: StockCode | None = None

    def mismatch(self, module: nn.Module) -> str | None:
        """How `module` differs from what `run` was written for, if it does."""
        needed = self.method, *self.reads, *(self.children or ())
        if missing := [name for name in needed if not hasattr(module, name)]:
            return f"it has no {', '.join(missing)}"
        if self.is_pre_hook:
            return None
        # Another processor may bring layers of its own, and its calls go to the original code.
        if self.children is not None and (not self.processors or type(module.processor) in self.processors):
            # torch's parametrizations act when a weight is read, so they still apply.
            known = {*self.children, *self.optional_children, "parametrizations"}
            if extra := sorted(_torch.child_slots(module).keys() - known):
                return f"it has an unexpected {', '.join(extra)}"
        method = getattr(type(module), self.method)
        if method is not getattr(self.cls, self.method):
            return f"its class overrides {self.method}"
        found, expected = (list(inspect.signature(function).parameters)[1:] for function in (method, self.run))
        if found != expected:
            return f"its {self.method} takes ({', '.join(found)}), expected ({', '.join(expected)})"
        return None


class Decline(NamedTuple):
    """What a step returns to leave a call to the original code, which gets the arguments just as they were given."""

    reason: str


class PatchedMethod(Replacement):
    """A step in its place on one module, with a count of the calls that it left to the original code."""

    context: Any = None

    def __init__(self, module: nn.Module, step: Step) -> None:
        super().__init__(module, step.method)
        self.step = step
        self.fallbacks: Counter[str] = Counter()
        self._stock = step.checked_against or stock_code(step.cls, step.method, step.processors)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        step = self.step
        reason = None if step.calls_original else self._stock.replaced(self.module)
        if not (reason := reason or (step.obstacle(self.module) if step.obstacle else None)):
            if not isinstance(result := step.run(self.module, *args, **kwargs), Decline):
                return result
            reason = result.reason
        self.count(reason)
        return self.original(*args, **kwargs)

    def settle_in(self, root: nn.Module) -> None:
        if self.step.context is not None and (context := self.step.context(root)) is not None:
            self.context = context
        for child in self.module.children():  # those that an op replaces, before a tool or torch.compile comes
            stock_code(type(child))

    def count(self, reason: str) -> None:
        """Note that this call leaves work to the original code."""
        # torch.compile would guard on the count, and so compile again for every call.
        if not torch.compiler.is_compiling():
            self.fallbacks[reason] += 1


def patch_on(module: nn.Module) -> PatchedMethod:
    """For a step that needs its context, its count or the original code."""
    return getattr(module, PATCH)


class PreHook(PatchedMethod):
    """A step that only looks at the arguments. As a hook, it leaves the signature that libraries read from a model."""

    def install(self) -> bool:
        self._hook = self.module.register_forward_pre_hook(self.step.run, with_kwargs=True)
        return True

    def remove(self) -> None:
        self._hook.remove()


@dataclass(frozen=True)
class Recipe:
    """The patch for one class of model or block.

    Attributes:
        steps: the model must hold at least one module for each that is required.
        miniature: builds a tiny model of the class, and a function that runs all the steps on it. Signatures cannot
            show that a library has changed a formula; comparing this model before and after patching can.
        sample: for a block, gives one of the `SampleSizes` asked for, and its arguments.
    """

    steps: tuple[Step, ...]
    miniature: Callable[[], tuple[nn.Module, Callable[[], Tensor]]] | None = None
    sample: Callable[[Any], tuple[nn.Module, dict[str, Any]]] | None = None

    def for_a_block(self, sample: Callable[[Any], tuple[nn.Module, dict[str, Any]]]) -> "Recipe":
        """A block holds only some of what its model does."""
        return replace(self, sample=sample, steps=tuple(replace(step, required=False) for step in self.steps))


def library_of(cls: type) -> Any:
    """The module that defines this class."""
    return sys.modules[cls.__module__]
