"""Putting a step in the place of one instance's method, and taking it out again."""

from collections import Counter
from types import MethodType
from typing import Any

import torch
from torch import nn

from kinetrope.models.patching._step import Step

_RECORD = "_kinetrope_replacement"


class Replacement:
    """Stands in for a bound method. A closure would still point at the first model after `copy.deepcopy`."""

    def __init__(self, module: nn.Module, step: Step) -> None:
        self.module: Any = module
        self.step = step
        self.active = True
        self.fallbacks: Counter[str] = Counter()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.step.run(self, *args, **kwargs) if self.active else self.original(*args, **kwargs)

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(type(self.module), self.step.method)(self.module, *args, **kwargs)

    def count(self, reason: str) -> None:
        """Note that this call leaves work to the original code."""
        # torch.compile would guard on the count, and so compile again for every call.
        if not torch.compiler.is_compiling():
            self.fallbacks[reason] += 1


def install(module: nn.Module, step: Step) -> Replacement | None:
    """The module's replacement, new or from an earlier call. None if a wrapper keeps the method out of reach."""
    own = vars(module)
    if _RECORD in own and step.method in own:
        return own[_RECORD]
    # A wrapper such as accelerate's keeps the method in another attribute. Going in there leaves the wrapper outermost.
    slots = [name for name, value in own.items() if _is_original(value, module, step)]
    if step.method not in own:
        slots = [step.method]
    if not slots:
        return None
    replacement = Replacement(module, step)
    own.update(dict.fromkeys([*slots, _RECORD], replacement))
    return replacement


def remove(module: nn.Module) -> None:
    own = vars(module)
    replacement = own.pop(_RECORD, None)
    if replacement is None:
        return
    replacement.active = False  # a later wrapper may hold it where it cannot be found
    method = replacement.step.method
    for name in [name for name, value in own.items() if value is replacement]:
        if name == method:
            del own[name]
        else:
            own[name] = MethodType(getattr(type(module), method), module)


def _is_original(value: object, module: nn.Module, step: Step) -> bool:
    if isinstance(value, Replacement):
        return not value.active
    function = getattr(type(module), step.method)
    return isinstance(value, MethodType) and value.__self__ is module and value.__func__ is function
