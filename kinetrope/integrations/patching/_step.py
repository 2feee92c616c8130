"""What a patch is made of: methods to replace, and what each replacement assumes of its module."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn


class PatchError(ValueError):
    """The model is unknown, or is not built as its patch assumes. Nothing was changed."""


@dataclass(frozen=True)
class Step:
    """One method of one kind of module, written with the ops.

    Attributes:
        name: what the summary calls it.
        classes: the modules that it applies to.
        run: takes a `Replacement` in the place of `self`, and then the method's own parameters, by their own names.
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
            if extra := sorted(module._modules.keys() - {*self.children, *self.optional_children, "parametrizations"}):
                return f"it has an unexpected {', '.join(extra)}"
        method = getattr(type(module), self.method)
        if not any(method is getattr(known, self.method, None) for known in self.classes):
            return f"its class overrides {self.method}"
        found, expected = (list(inspect.signature(function).parameters)[1:] for function in (method, self.run))
        if found != expected:
            return f"its {self.method} takes ({', '.join(found)}), expected ({', '.join(expected)})"
        return None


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
