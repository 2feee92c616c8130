"""Putting a step in the place of one instance's method, and taking it out again."""

from collections import Counter
from types import MethodType
from typing import Any

import torch
from torch import nn

from kinetrope.integrations.patching._step import Step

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
    slots = [(holder, name) for holder, name in _slots(module) if _is_original(holder[name], module, step)]
    if step.method not in own:
        slots = [(own, step.method)]
    if not slots:
        return None
    replacement = own[_RECORD] = Replacement(module, step)
    for holder, name in slots:
        # torch.compile guards a bound method by its code, but an object by its identity: each block would compile anew.
        holder[name] = replacement.__call__
    return replacement


def remove(module: nn.Module) -> None:
    own = vars(module)
    replacement = own.pop(_RECORD, None)
    if replacement is None:
        return
    replacement.active = False  # a later wrapper may hold it where it cannot be found
    method = replacement.step.method
    for holder, name in _slots(module):
        if _owner(holder[name]) is not replacement:
            continue
        if holder is own and name == method:
            del own[name]
        else:
            holder[name] = MethodType(getattr(type(module), method), module)


def _slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where a wrapper may keep the method. Going in there leaves the wrapper outermost.

    accelerate uses another attribute of the module, and diffusers a link in its chain of hooks.
    """
    links = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    return [(holder, name) for holder in map(vars, (module, *links)) for name in holder]


def _owner(value: object) -> object:
    return value.__self__ if isinstance(value, MethodType) else None


def _is_original(value: object, module: nn.Module, step: Step) -> bool:
    if isinstance(owner := _owner(value), Replacement):
        return not owner.active
    function = getattr(type(module), step.method)
    return isinstance(value, MethodType) and value.__self__ is module and value.__func__ is function
