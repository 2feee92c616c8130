"""Replacing a method of one module, and telling whether another tool has hooked it or replaced any code that it runs.

To run an op in a method's place is right only while the method, and every function that it calls, is the library's own.
"""

import dis
import inspect
import sys
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from kinetrope import _torch
from kinetrope.integrations import diffusers_internals

OURS = "_kinetrope"  # the start of every attribute that the package puts on another library's module
CALLED_BY_NAME = "dispatch_attention_fn"  # the one helper that steps call as the original does, so it may be swapped

_LIBRARIES = ("torch", "diffusers", "transformers", "kernels")  # transformers wraps some helpers with `kernels`
_ORIGINALS = SimpleNamespace()
_SURVEYS = SimpleNamespace()  # not a dict, on whose length torch.compile would guard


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
    return any(_torch.has_hooks(part) or _is_wrapped(part, ignoring) or _forward_replaced(part) for part in parts)


def _is_wrapped(module: nn.Module, ignoring: tuple[type, ...]) -> bool:
    if type(module).__call__ is not nn.Module.__call__:
        return True
    # Offloading wraps `forward`, and puts the bound method back when it is undone.
    forward = module.__dict__.get("forward")
    if forward is None or getattr(forward, "__func__", None) is type(module).forward:
        return False
    return not (isinstance(owner := _owner(forward), Replacement) and (owner.exact or isinstance(owner, ignoring)))


def _forward_replaced(module: nn.Module) -> str | None:
    code = getattr(_SURVEYS, _key(type(module), "forward"), None)
    return _survey_again(type(module), "forward") if code is None else code.replaced(module)


def _owner(value: object) -> object:
    return value.__self__ if isinstance(value, MethodType) else None


class StockCode:
    """A class's method, and the functions that it calls by name, as they are now.

    Args:
        processors: classes whose `__call__` the method runs.
        checked: the code is taken as it is, whoever wrote it, because the op has just been compared with it.
    """

    def __init__(self, cls: type, method: str, processors: tuple[type, ...] = (), checked: bool = False) -> None:
        self._asked = cls, method, processors, checked
        self._survey()

    def __reduce__(self) -> tuple[Any, ...]:
        return (StockCode, self._asked) if self._asked[3] else (stock_code, self._asked[:3])

    def __deepcopy__(self, memo: Any) -> "StockCode":
        return self

    def replaced(self, module: object) -> str | None:
        """What `module` would not run as it was: its class may be a subclass, and it may have methods of its own."""
        for holder, name, seen in self._watched:
            if getattr(type(module) if holder is None else holder, name, None) != seen:
                if self._foreign:  # the library's own code may be back, for the next call
                    _survey_again(*self._asked[:2], *self._asked[2])
                return f"{name} was replaced"
        for name in self._helpers:
            if name in module.__dict__:
                return f"{name} was replaced"
        return self._foreign

    def _survey(self) -> None:
        cls, method, processors, checked = self._asked
        found: dict[tuple[Any, str], Any] = {}
        self._foreign: str | None = None
        places = [(cls, method), *((processor, "__call__") for processor in processors)]
        for holder, name in places:  # which grows
            value = getattr(holder, name, None)
            is_code = isinstance(value, property) or (callable(value) and not inspect.isclass(value))
            if (holder, name) in found or not is_code or name == CALLED_BY_NAME:
                continue
            found[holder, name], home = value, _package(holder, name)
            if not checked and home in _LIBRARIES and not _is_a_librarys(value):
                self._foreign = self._foreign or f"{name} was replaced"
            elif holder not in (F, torch) and isinstance(function := _layers(value)[-1], FunctionType):
                places += _calls(function, [cls, *processors]) if _package(function) == home else []
        self._watched = [(None if holder is cls else holder, name, seen) for (holder, name), seen in found.items()]
        self._helpers = [name for holder, name in found if holder is cls and name != method]


def stock_code(cls: type, method: str = "forward", processors: tuple[type, ...] = ()) -> StockCode:
    """One for the process, so that a later patch does not take a swapped function for the original."""
    key = _key(cls, method, *processors)
    if not hasattr(_SURVEYS, key):
        setattr(_SURVEYS, key, StockCode(cls, method, processors))
    elif getattr(_SURVEYS, key)._foreign:
        getattr(_SURVEYS, key)._survey()
    return getattr(_SURVEYS, key)


@_torch.untraced
def _key(cls: type, method: str, *processors: type) -> str:
    return f"{method}_{id(cls)}" + "".join(f"_{id(each)}" for each in processors)


@_torch.untraced
def _survey_again(cls: type, method: str, *processors: type) -> str | None:
    return stock_code(cls, method, processors)._foreign


def _calls(function: FunctionType, classes: list[type]) -> Iterator[tuple[Any, str]]:
    """Where each name in its code may lead. To watch too much costs at most a needless fallback."""
    steps = list(_instructions(function.__code__))
    named = {step.argval: function.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"}
    yield from ((sys.modules.get(function.__globals__.get("__name__", "")), name) for name in named)
    bases = classes[0].__mro__[1:] if "super" in named else ()
    classes = [*classes, *(x for x in named.values() if inspect.isclass(x) and x.__module__ == function.__module__)]
    for name in (step.argval for step in steps if "ATTR" in step.opname or "METHOD" in step.opname):
        yield from ((base, name) for base in bases if name in vars(base) and base not in nn.Module.__mro__)
        if not hasattr(nn.Module, name):
            yield from ((cls, name) for cls in classes)
        if hasattr(F, name) and any(x is F or x is nn or x is torch for x in named.values()):
            yield from ((F, name), (torch, name))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield from _instructions(step.argval) if isinstance(step.argval, CodeType) else [step]


def _layers(value: Any) -> list[Any]:
    """A function's decorators, and then the function."""
    value = value.__func__ if inspect.ismethod(value) else value.fget if isinstance(value, property) else value
    inner = getattr(value, "__wrapped__", None)
    if isinstance(value, nn.Module):  # `kernels` makes a module of a function, whose `forward` closes over that
        held = (cell.cell_contents for cell in getattr(value.forward, "__closure__", None) or ())
        inner = next(filter(inspect.isfunction, held), None)
    return [value] if inner is None else [value, *_layers(inner)]


def _is_a_librarys(value: Any) -> bool:
    *decorators, function = _layers(value)
    if (package := _package(function)) in sys.stdlib_module_names:
        return inspect.isroutine(function)  # and not a partial or a mock
    return package in _LIBRARIES and all(_package(each) in (package, "functools", "kernels") for each in decorators)


def _package(thing: Any, attribute: str = "") -> str:
    """Where it was written, or the class from which it has this attribute. `functools.wraps` forges `__module__`."""
    if inspect.isclass(thing):
        thing = next((base for base in thing.__mro__ if attribute in vars(base)), thing)
    if isinstance(thing, FunctionType):
        name = thing.__globals__.get("__name__")
    elif inspect.ismodule(thing):
        name = thing.__name__
    else:
        name = getattr(thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing), "__module__", "")
    return (name or "builtins").partition(".")[0]
