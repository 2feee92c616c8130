"""Replacing a method of one module, and telling whether other code has hooked a module."""

from functools import cache
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from torch import nn

from kinetrope import _torch
from kinetrope.integrations import diffusers_internals
from kinetrope.integrations._stock_code import replaced_in

OURS = "_kinetrope"  # the start of every attribute that the package puts on another library's module
_ORIGINALS = SimpleNamespace()


class Replacement:
    """Stands in for a bound method. A closure would still point at the first model after `copy.deepcopy`.

    Attributes:
        exact: whether `run` gives the original's very bits, so that it need not count as a hook.
    """

    exact = False

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self.module: Any = module
        self.method = method
        self.active = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs) if self.active else self.original(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def original(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(_ORIGINALS, _note_original(type(self.module), self.method))(self.module, *args, **kwargs)

    def install(self) -> bool:
        """False if a wrapper keeps the method out of reach."""
        own = vars(self.module)
        slots = [(holder, name) for holder, name in self._slots() if self._is_original(holder[name])]
        if self.method not in own:
            slots = [(own, self.method)]
        for holder, name in slots:
            # torch.compile guards a bound method by its code, but an object by identity: each block would compile anew.
            holder[name] = MethodType(_entry_for(f"{type(self.module).__name__}.{self.method}"), self)
        return bool(slots)

    def remove(self) -> None:
        self.active = False  # a later wrapper may hold it where it cannot be found
        for holder, name in self._slots():
            if _owner(holder[name]) is not self:
                continue
            if holder is vars(self.module) and name == self.method:
                del holder[name]
            else:
                holder[name] = MethodType(getattr(type(self.module), self.method), self.module)

    def _slots(self) -> list[tuple[dict[str, Any], str]]:
        """Where a wrapper may keep the method. Going in there leaves the wrapper outermost.

        accelerate uses another attribute of the module, and diffusers a link in its chain of hooks.
        """
        holders: list[Any] = [self.module, *diffusers_internals.hook_links(self.module)]
        return [(vars(holder), name) for holder in holders for name in vars(holder)]

    def _is_original(self, value: Any) -> bool:
        if isinstance(owner := _owner(value), Replacement):
            return not owner.active and owner.method == self.method
        return owner is self.module and value.__func__ is getattr(type(self.module), self.method)


@_torch.untraced
def _note_original(cls: type, method: str) -> str:
    """torch.compile takes diffusers' `Attention` for a function, and finds no method on it. It finds one here."""
    setattr(_ORIGINALS, key := f"{method}_{id(cls)}", getattr(cls, method))
    return key


@cache
def _entry_for(name: str) -> FunctionType:
    """`Replacement.__call__` with a code object of its own, since torch.compile limits the graphs of each."""
    return FunctionType(Replacement.__call__.__code__.replace(co_name=name), globals(), "__call__")


def is_hooked(module: nn.Module, ignoring: tuple[type, ...] = (), within: bool = True) -> bool:
    """Whether to skip calling it would skip other code: a hook of any library's, or a swapped function.

    Backward hooks count, since only a call sets them up. Replacements of the kinds in `ignoring` do not.
    """
    parts = module.modules() if within else [module]
    return any(_torch.has_hooks(part) or _is_wrapped(part, ignoring) or replaced_in(part) for part in parts)


def _is_wrapped(module: nn.Module, ignoring: tuple[type, ...]) -> bool:
    if type(module).__call__ is not nn.Module.__call__:
        return True
    # Offloading wraps `forward`, and puts the bound method back when it is undone.
    forward = module.__dict__.get("forward")
    if forward is None or getattr(forward, "__func__", None) is type(module).forward:
        return False
    return not (isinstance(owner := _owner(forward), Replacement) and (owner.exact or isinstance(owner, ignoring)))


def _owner(value: object) -> object:
    return value.__self__ if isinstance(value, MethodType) else None
