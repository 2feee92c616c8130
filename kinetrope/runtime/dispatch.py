"""From a public function to its route: checking a call, planning it once, and showing it to torch where needed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import wraps
from inspect import Parameter, Signature
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kinetrope import _torch
from kinetrope.runtime.context import TWIN, changed, context, hooked
from kinetrope.runtime.launch import Plan, getter, tensor_names
from kinetrope.runtime.routes import Chosen, RankingKey, Request, Route, Watcher, choose, find, require, twin_of

_MOST_REMEMBERED, _MOST_RECENT = 4096, 8
_REMEMBERED = (), (Watcher.AUTOGRAD,)  # under other watchers, sizes may be symbols
_PLAIN = (Tensor, torch.nn.Parameter)
# These hand any operator on to the tensors that they stand for, so they keep the kernels.
_TRANSPARENT = ("FakeTensor", "FunctionalTensor", "AsyncCollectiveTensor")

Call = TypeVar("Call")
Gradients = Mapping[str, Any]  # tensors or None, by the name of the argument
# It takes the call, the outputs kept, the outputs' gradients and the names of the arguments that want one.
Backward = Callable[[Call, Sequence[Tensor], Sequence[Tensor], set[str]], Gradients | None]
Function = TypeVar("Function", bound=Callable[..., Any])

OPS: dict[str, Callable[..., Any]] = {}


class PublicOp(NamedTuple):
    """The event of a call outside compiled code. The function that comes of it takes the caller's own arguments."""

    name: str


def public(function: Function) -> Function:
    """Lists an op in `OPS`, and lets a tool see its calls or stand in for it."""
    name = function.__qualname__.replace("RingKV.", "ring_")

    def op(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not context.hooks.get(PublicOp):
            return function(*args, **kwargs)
        run = hooked(PublicOp(name), function)
        with changed(hooks=context.hooks | {PublicOp: ()}):  # an op that is made of others is one call
            return run(*args, **kwargs)

    op.__code__ = op.__code__.replace(co_name=name)  # torch.compile limits its graphs for each code object
    OPS[name] = wraps(function)(op)
    return cast(Function, op)


def is_intercepted() -> bool:
    return not is_compiling() and bool(context.hooks.get(PublicOp))


class Routing(NamedTuple):
    """The event of choosing a route for a call that has not been seen before."""

    op: "Op[Any]"
    request: Request
    chosen: Chosen


@dataclass(eq=False, repr=False)
class Op(Generic[Call]):
    """An op whose arguments are the fields of `kind`, and whose result is a list of tensors.

    Args:
        fake: empty tensors like the results.
        check: sees each new combination of layouts and options. `check_values` sees every call on a CPU.
        recorded: the call that a kernel is given when autograd records it, if that should have further outputs.
        keep: what `backward` needs of a call and its outputs. By default, the call alone.
        backward: the gradients of the Triton kernel. Without it, or if it returns None, the twin is differentiated.
        if_changed: advice to add to torch's error when a tensor has changed before the backward.
        is_8bit: whether a call rounds to 8 bits or reads such values, and so has no gradient.
        any_layout: whether the planners take last axes with gaps. Otherwise such tensors are copied first.
        ranking_key: for an op whose routes `kinetrope tune` times.
    """

    name: str
    kind: type[Call]
    routes: Sequence[Route]
    _: KW_ONLY
    fake: Callable[[Call], list[Tensor]]
    check: Callable[[Call], None] = lambda call: None
    check_values: Callable[[Call], None] | None = None
    recorded: Callable[[Call], Call] | None = None
    keep: Callable[[Call, list[Tensor]], tuple[Call, list[Tensor]]] = lambda call, outputs: (call, [])
    backward: Backward[Call] | None = None
    if_changed: str = ""
    mutates: Sequence[str] = ()
    is_8bit: Callable[[Call], bool] = lambda call: False
    any_layout: bool = False
    ranking_key: RankingKey | None = None

    def __post_init__(self) -> None:
        kind, mutates = self.kind, self.mutates
        hints = {field.name: field.type for field in fields(cast(Any, kind))}
        self._names, self._tensor_names = tuple(hints), tensor_names(kind)
        self._tensors = getter(self._tensor_names)
        self._options = getter(tuple(name for name in hints if name not in self._tensor_names))
        if not any(route.opaque for route in self.routes):
            return

        def implementation(*arguments: Any) -> list[Tensor] | None:
            outputs = self._remembered(kind(*arguments[:-1]), arguments[-1])
            return None if mutates else outputs

        typed = [*hints.items(), ("route", str)]  # from which torch infers the schema
        taken = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, annotation=hint) for name, hint in typed]
        vars(implementation)["__signature__"] = Signature(taken, return_annotation=None if mutates else list[Tensor])
        self.operator = torch.library.custom_op(f"kinetrope::{self.name}", implementation, mutates_args=mutates)
        self.operator.register_fake(lambda *arguments: None if mutates else self.fake(kind(*arguments[:-1])))
        if not mutates and find(self.routes, TWIN):
            self.operator.register_autograd(self._differentiate, setup_context=self._save)

    def __call__(self, call: Call, route: str | None = None) -> list[Tensor]:
        """A backward names its `route`: it follows its forward, whatever the backend is by then."""
        if not is_compiling():
            return self._remembered(call, route, watched=True)
        tensors = tuple(getattr(call, name) for name in self._tensor_names)
        self.check(call)
        return self._prepare(call, tensors, route, _watchers(tensors, compiling=True))(call)

    @_torch.eager_only
    def _remembered(self, call: Call, route: str | None, watched: bool = False) -> list[Tensor]:
        """A model repeats a few calls, and telling that this is one of them is far quicker than describing it."""
        tensors, options = self._tensors(call), self._options(call)
        # 2.0 == 2 and True == 1, but only one of each would pass the checks.
        state = context.backend, watched, torch.is_grad_enabled()
        key: Any = self, route, state, options, *map(type, options + tensors)
        try:
            recent = context.plans.get(key, ())
        except TypeError:  # an option is a symbol, or is of a type that the checks will refuse
            key, recent = None, ()
        for are_alike, known in recent:
            if are_alike(tensors):
                plan = known
                break
        else:
            plan = self._plan_once(call, route, watched, key)
        if self.check_values is not None and tensors[0].is_cpu:
            self.check_values(call)
        return plan(call)

    def _plan_once(self, call: Call, route: str | None, watched: bool, key: tuple[Any, ...] | None) -> Plan:
        """Checks and plans once for each combination of layouts and options."""
        tensors, plans = self._tensors(call), context.plans
        watchers = _watchers(tensors) if watched else ()
        if key is None or watchers not in _REMEMBERED or not all(x is None or isinstance(x, Tensor) for x in tensors):
            self.check(call)
            return self._prepare(call, tensors, route, watchers)
        described = *key, watchers, *(x if x is None else (x.shape, x.stride(), x.dtype, x.device) for x in tensors)
        if (plan := plans.get(described)) is None:
            self.check(call)
            plan = self._prepare(call, tensors, route, watchers)
            if len(plans) >= _MOST_REMEMBERED:
                plans.clear()
            plans[described] = plan
        note_recent(key, (_torch.likeness(tensors), plan))
        return plan

    def unwatched_plan(self, call: Call) -> Plan | None:
        """For a caller that repeats a call which has passed the checks. None if torch must see the call."""
        tensors = self._tensors(call)
        return None if _watchers(tensors) else self._prepare(call, tensors, None, ())

    def _prepare(self, call: Call, tensors: tuple[Any, ...], route: str | None, watchers: Sequence[Watcher]) -> Plan:
        is_lossy = watchers and self.is_8bit(call) and not self.mutates  # what is stored has no gradient to lose
        if is_lossy and (Watcher.AUTOGRAD in watchers or _torch.has_tangent(tensors)):
            raise RuntimeError(
                f"{self.name} in 8 bits is for inference only, but an input needs a gradient: "
                "call it under torch.no_grad() or torch.inference_mode()"
            )
        request = Request(call, tensors[0], watchers)
        if route is not None:
            named = find(self.routes, route)
            if named is None:
                raise ValueError(f"{self.name} has no route {route!r}")
            require(named, request)
            return self.plan(named, request)
        chosen = choose(self.routes, request, self.ranking_key)
        plan = self.plan(chosen.route, request)
        return plan if is_compiling() else hooked(Routing(self, request, chosen), plan)

    def plan(self, route: Route, request: Request) -> Plan:
        call = request.call
        if not route.opaque:
            return route.planner(call)
        if request.watchers:  # the dispatcher takes longer than a small kernel, so it is entered only now
            return self._through_torch(route.name, request.watchers)
        gapped = [] if self.any_layout else [name for name in self._tensor_names if _has_gaps(getattr(call, name))]
        if gapped:
            return lambda call: self._remembered(
                replace(call, **{name: getattr(call, name).contiguous() for name in gapped}), route.name
            )
        return route.planner(call)

    def _through_torch(self, route: str, watchers: Sequence[Watcher]) -> Plan:
        def run(call: Call) -> list[Tensor]:
            if self.recorded is not None and Watcher.AUTOGRAD in watchers:
                call = self.recorded(call)
            return self.operator(*[getattr(call, name) for name in self._names], route)

        return run

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        call: Any = self.kind(*inputs[:-1])
        call, outputs = self.keep(call, output)
        ctx.save_for_backward(*self._tensors(call), *outputs)
        ctx.options = {name: value for name, value in vars(call).items() if name not in self._tensor_names}

    def _differentiate(self, ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        try:
            saved, count = ctx.saved_tensors, len(self._tensor_names)
        except RuntimeError as error:
            if self.if_changed and "inplace" in str(error):
                error.add_note(self.if_changed)
            raise
        call = self.kind(**dict(zip(self._tensor_names, saved[:count], strict=True)), **ctx.options)
        wanted = {name for name, needed in zip(self._names, ctx.needs_input_grad, strict=False) if needed}
        found = None if self.backward is None else self.backward(call, saved[count:], grads, wanted)
        if found is None:
            found = self._recompute(call, grads, sorted(wanted))
        return *(found.get(name) for name in self._names), None

    def _recompute(self, call: Any, grads: list[Tensor], wanted: list[str]) -> Gradients:
        second_order = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that one tensor passed as two arguments is told apart.
            given = [getattr(call, name) for name in wanted]
            leaves = [x.view_as(x) if second_order and x.requires_grad else x.detach().requires_grad_() for x in given]
            outputs = twin_of(self.routes).planner(call)(replace(call, **dict(zip(wanted, leaves, strict=True))))
            followed = [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]
            ys, directions = [y for y, _ in followed], [grad for _, grad in followed]
            found = torch.autograd.grad(ys, leaves, directions, create_graph=second_order, allow_unused=True)
        return dict(zip(wanted, found, strict=True))


def note_recent(key: tuple[Any, ...], entry: object) -> None:
    """Put it first among the few that are kept under this key, and tried in turn."""
    plans = context.plans
    plans[key] = entry, *plans.get(key, ())[: _MOST_RECENT - 1]


def _has_gaps(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.numel() > 1 and tensor.shape[-1] > 1 and tensor.stride(-1) != 1


def _watchers(tensors: tuple[Any, ...], compiling: bool = False) -> tuple[Watcher, ...]:
    found: tuple[Watcher, ...] = ()
    grad_enabled, needs_grad = torch.is_grad_enabled(), False
    for x in tensors:
        if x is not None:
            # A lazy negation, as in `turns.conj().imag`, is not in the memory that a kernel reads.
            if type(x) not in _PLAIN or (not compiling and x.is_neg()):
                found += (Watcher.TRACER if type(x).__name__ in _TRANSPARENT else Watcher.SUBCLASS,)
            needs_grad = needs_grad or (grad_enabled and getattr(x, "requires_grad", False))
    if compiling:
        found += (Watcher.TRACER if _torch.is_exporting() else Watcher.COMPILER,)
    elif _torch.dispatch_modes() or _torch.is_jit_tracing():
        found += (Watcher.TRACER,)
    if _torch.in_func_transform() or _torch.has_tangent(tensors):
        found += (Watcher.TRANSFORM,)
    return (*found, Watcher.AUTOGRAD) if needs_grad else found


def fresh_like(*tensors: Tensor | None) -> list[Tensor]:
    """A contiguous tensor like each one given: what most kernels return."""
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def named(values: Sequence[Tensor], **places: object) -> Gradients:
    """`values` in order, under the names of those `places` that are not None. Operators cannot return None."""
    return dict(zip((name for name, place in places.items() if place is not None), values, strict=True))


def uses_tf32(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype is torch.float32 and _tf32_is_on()


# torch.compile guards on this setting but cannot trace it, and `allow_tf32` raises once `fp32_precision` has been set.
@_torch.untraced
def _tf32_is_on() -> bool:
    return _torch.fp32_precision("cuda", "matmul") == "tf32"
