"""What a patch is made of: methods to replace, and what each replacement assumes of its module."""

import inspect
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope.integrations._layers import Int8Attention, tables_obstacle
from kinetrope.integrations._methods import OURS, Replacement, StockCode, is_hooked, stock_code
from kinetrope.ops import Quantized

PATCH = f"{OURS}_patch"  # the attribute in which a module holds its `PatchedMethod`

_TABLES = "rotary_emb", "freqs_cis"  # how diffusers' names for RoPE's tables end

Run = TypeVar("Run", bound=Callable[..., Any])
Miniature = tuple[nn.Module, Callable[[], Tensor]]  # a tiny model, and a function that runs it


class PatchError(ValueError):
    """The model is unknown, or is not built as its patch assumes. Nothing was changed."""


@dataclass(frozen=True)
class Step:
    """One method of one kind of module, written with the ops.

    Attributes:
        name: what the summary calls it.
        cls: the modules that it applies to.
        run: takes the module, and then the method's own parameters, by their own names unless it has `taking`. It
            returns the method's result, or else a `Decline`.
        reads: the attributes that `run` needs.
        children: every submodule that the method may have, where another would change its maths.
        optional_children: those that only some configurations have.
        required: whether a model without any such module is refused.
        applies: says which modules of the class it is for, if not all.
        inlets: the paths of the linear layers that alone may read its input, if `run` can take that in 8 bits.
        obstacle: says why a module, as it is now, must run its original code, whatever the arguments.
        processors: diffusers' stock attention processors, whose code it also replaces. They keep their settings.
        always: whether it runs even where a tool has replaced the library's code, as one that calls that code may.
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
    applies: Callable[[Any], bool] | None = None
    inlets: tuple[str, ...] | None = None
    obstacle: Callable[[Any], str | None] | None = None
    processors: tuple[type, ...] = ()
    always: bool = False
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
        if hasattr(self.run, "takes"):
            found, expected = list(_defaults_of(method)), self.run.takes[0]
        if found != expected:
            return f"its {self.method} takes ({', '.join(found)}), expected ({', '.join(expected)})"
        return None


def taking(parameters: str, keywords: str = "") -> Callable[[Run], Run]:
    """For a step that has its own names for the method's `parameters`, and for any `keywords` that it knows among the
    method's further arguments. It is given them all in order, and a call with any other argument is declined."""

    def note(run: Run) -> Run:
        vars(run)["takes"] = parameters.split(), keywords.split()
        return run

    return note


def _defaults_of(method: Callable[..., Any]) -> dict[str, Any]:
    _, *parameters = inspect.signature(method).parameters.values()
    return {each.name: each.default for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


class Decline(NamedTuple):
    """What a step returns to leave a call to the original code, which gets the arguments just as they were given."""

    reason: str


class PatchedMethod(Replacement):
    """A step in its place on one module, with a count of the calls that it left to the original code."""

    eight_bits: torch.dtype | None = None  # of the linear layers in its block
    quant: str | None = None  # of its attention

    def __init__(self, module: nn.Module, step: Step) -> None:
        super().__init__(module, step.method)
        self.step = step
        self.fallbacks: Counter[str] = Counter()
        self._stock = step.checked_against or stock_code(step.cls, step.method, step.processors)
        self._defaults: dict[str, Any] | None = None
        if hasattr(step.run, "takes"):
            self._defaults = _defaults_of(getattr(step.cls, step.method)) | dict.fromkeys(step.run.takes[1])

    def run(self, *args: Any, **kwargs: Any) -> Any:
        result = Decline(reason) if (reason := self.obstacle()) else self._run_step(args, kwargs)
        if not isinstance(result, Decline):
            return result
        self.count(result.reason)
        return self.original(*args, **kwargs)

    @property
    def name(self) -> str:
        return self.step.name + ", and 8-bit attention" * bool(self.quant and not self.step.always)

    def obstacle(self) -> str | None:
        reason = None if self.step.always else self._stock.replaced(self.module)
        return reason or (self.step.obstacle(self.module) if self.step.obstacle else None)

    def _run_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (defaults := self._defaults) is None:
            return self.step.run(self.module, *args, **kwargs)
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        if len(given) > len(defaults):
            return Decline(f"argument {list(given)[len(defaults)]}")
        if len(args) > len(defaults) or any(x is inspect.Parameter.empty for x in given.values()):
            return Decline("another number of arguments")
        if self.step.processors and torch.is_grad_enabled():
            for name, x in given.items():
                if name.endswith(_TABLES) and (reason := tables_obstacle([x] if isinstance(x, Tensor) else x)):
                    return Decline(reason)
        return self.step.run(self.module, *given.values())

    def original(self, *args: Any, **kwargs: Any) -> Any:
        if self.eight_bits is not None:  # a block may have handed its input over in 8 bits
            args, kwargs = tuple(map(self._widened, args)), {name: self._widened(x) for name, x in kwargs.items()}
        if self.quant is None:
            return Replacement.original(self, *args, **kwargs)
        with Int8Attention() as intercepted:
            result = Replacement.original(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            for reason in filter(None, intercepted.reasons or ["it calls no SDPA"]):
                self.count(f"left in 16 bits, as {reason}")
        return result

    def _widened(self, x: Any) -> Any:
        return x.dequantize(self.inlets[0].weight.dtype) if isinstance(x, Quantized) else x

    @property
    def inlets(self) -> list[Any]:
        children = _torch.child_slots(self.module)
        paths = (path for path in self.step.inlets or () if children.get(path.partition(".")[0]) is not None)
        return [self.module.get_submodule(path) for path in paths]

    def count(self, reason: str) -> None:
        """Note that this call leaves work to the original code."""
        # torch.compile would guard on the count, and so compile again for every call.
        if not torch.compiler.is_compiling():
            self.fallbacks[reason] += 1


def patch_on(module: nn.Module) -> PatchedMethod:
    """For a step that needs its count or the original code."""
    return getattr(module, PATCH)


def runs_its_step(module: nn.Module) -> bool:
    """Whether a call of it would run our code, and no other."""
    method = vars(module).get(PATCH)
    return method is not None and not is_hooked(module, (PatchedMethod,), within=False) and not method.obstacle()


def takes(*modules: nn.Module) -> torch.dtype | None:
    """The `quantize` argument for the op that makes these modules' input."""
    for module in modules:
        method = vars(module).get(PATCH)
        if method is None or method.eight_bits is None or method.step.inlets is None or not runs_its_step(module):
            return None
        if not all(takes(layer) for layer in method.inlets):
            return None
    return patch_on(modules[0]).eight_bits if modules else None


class PreHook(PatchedMethod):
    """A step that only looks at the arguments. As a hook, it leaves the signature that libraries read from a model."""

    def install(self) -> bool:
        self._hook = self.module.register_forward_pre_hook(self.step.run, with_kwargs=True)
        return True

    def remove(self) -> None:
        self._hook.remove()


def install(module: nn.Module, step: Step) -> PatchedMethod | None:
    """New, or from an earlier `patch`. None if a wrapper keeps the method out of reach."""
    own = vars(module)
    if PATCH in own and own[PATCH].step.checked_against is not step.checked_against:
        own.pop(PATCH).remove()
    if PATCH not in own or (step.method not in own and not step.is_pre_hook):
        if not (method := (PreHook if step.is_pre_hook else PatchedMethod)(module, step)).install():
            return None
        own[PATCH] = method
    for child in module.children():  # those that an op replaces, before a tool or torch.compile comes
        stock_code(type(child))
    return own[PATCH]


@dataclass(frozen=True)
class Recipe:
    """The patch for one class of model or block.

    Attributes:
        steps: the model must hold at least one module for each that is required.
        miniature: builds a tiny model of the class, and a function that runs all the steps on it. Signatures cannot
            show that a library has changed a formula; comparing this model before and after patching can.
        sample: for a block, takes the fields of `SampleSizes`, and gives one of that size with its arguments.
    """

    steps: tuple[Step, ...]
    miniature: Callable[[], Miniature] | None = None
    sample: Callable[..., tuple[nn.Module, dict[str, Any]]] | None = None


def library_of(cls: type) -> Any:
    """The module that defines this class."""
    return sys.modules[cls.__module__]
