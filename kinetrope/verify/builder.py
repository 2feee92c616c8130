"""The one builder of an op's problems. It takes a call on meta tensors, which have only layouts, and draws its values.

Our own cases make such a call from their sizes, and recorded ones from a file.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinetrope._checks import check_choice
from kinetrope._tensors import widened
from kinetrope.kernels.quantize.call import EIGHT_BITS
from kinetrope.models.quantized import EIGHT_BITS_BY_NAME
from kinetrope.ops import Quantized
from kinetrope.ops.quantize.formula import quantize
from kinetrope.runtime import TWIN, Plan, Routing
from kinetrope.runtime.context import replanning
from kinetrope.runtime.dispatch import OPS
from kinetrope.verify.accuracy import Function, Tokenwise, nearest_source, outputs_of
from kinetrope.verify.hard import NOT_FINITE, UNREAD, VALUES, laid_out
from kinetrope.verify.problem import Filler, Problem, Workload, bytes_of

Arguments = dict[str, Any]
New = Callable[..., Tensor]  # `torch.empty` on the meta device, in the case's dtype
# Takes an argument without values, all of the call's with the earlier ones drawn, and a filler. It gives a tensor,
# which the formula gets as it is, even on the host; a `Pair`; or a function that derives the value from the inputs.
Draw = Callable[[Any, Arguments, Filler], Any]


class Pair(NamedTuple):
    """An argument as the op takes it, and as its formula does."""

    ours: Any
    plain: Any


@dataclass(frozen=True)
class OpInfo:
    """What the builder must know of an op. Each function takes the call's arguments."""

    formula: Function
    draws: Mapping[str, Draw] = field(default_factory=dict)  # for the arguments that a standard normal does not suit
    constants: tuple[str, ...] = ()  # the tensors that get no gradient, and stay as they are for the oracle
    activations: tuple[str, ...] = ("x",)  # which get the hard values
    # Hard inputs of its own: sizes at a tile's edges, samples that differ, and options. Each changes some fields of the
    # workload, and then some arguments, where a function gives one from the call.
    variations: Mapping[str, Arguments] = field(default_factory=dict)
    unread: Callable[[Arguments], Mapping[str, Tensor]] | None = None  # masks of what that variation fills with NaN
    flops: Callable[[Arguments], int] = lambda call: 0
    extra_bytes: Callable[[Arguments], int] = lambda call: 0  # moved besides its tensors and results; may be negative
    token_axes: Callable[[Arguments], Mapping[str, int]] = lambda call: {"x": -2}
    is_tokenwise: Callable[[Arguments], bool] = lambda call: False  # with tokens on axis 1 of its first inputs
    # Smaller forms of a recorded call, to be tried in turn, if it needs more than fewer tokens on those axes.
    shortened: Callable[[Arguments], Iterator[Arguments]] | None = None
    recorded_as: Callable[[Arguments], list[Workload]] | None = None  # real and small, if layouts cannot describe it
    checked: Function | None = None  # see `Problem`. It takes the op's own arguments too, by name.
    backward_kernel: bool = False
    exact: bool = False
    capturable: bool = True


INFOS: dict[str, OpInfo] = {}


def normal(mean: float = 0.0, std: float = 1.0) -> Draw:
    return lambda like, call, fill: fill.normal(*like.shape, mean=mean, std=std, dtype=like.dtype)


def linear_weight(like: Tensor, call: Arguments, fill: Filler) -> Tensor:
    """Which keeps a product's outputs near 1."""
    return fill.normal(*like.shape, std=like.shape[-1] ** -0.5, dtype=like.dtype)


def product_flops(call: Arguments) -> int:
    return 2 * call["x"].numel() * call["weight"].shape[-2]


class OpWorkload(Workload):
    def call(self, new: New) -> Arguments:
        raise NotImplementedError

    def build(self, fill: Filler) -> Problem:
        info, fill = INFOS[self.op], replace(fill)  # from its seed again, so that the call can be made twice
        changes = dict(info.variations.get(fill.input, {}))
        varied = replace(self, **{name: changes.pop(name) for name in vars(self) if name in changes})
        call = varied.call(partial(torch.empty, dtype=fill.dtype, device="meta"))
        call |= {name: change(call) if callable(change) else change for name, change in changes.items()}
        if fill.input in VALUES:
            call.pop("score_bound", None)  # a promise that they would break
        ours, plain = {}, without_defaults(self.op, call)
        for name, like in plain.items():
            ours[name], plain[name] = _drawn(info, name, like, plain, fill)
        for name, mask in info.unread(plain).items() if info.unread and fill.input == UNREAD else ():
            (ours[name].scales if isinstance(ours[name], Quantized) else ours[name])[mask] = torch.nan
        tensors = {name: x for name, x in ours.items() if isinstance(x, Tensor) and name not in info.constants}
        names = [name for name, x in tensors.items() if x.is_floating_point() or info.exact]
        inputs = tuple(tensors[name] for name in names) or (fill.normal(1),)  # whose dtype the formula takes

        given = {name: _for_the_formula(x, fill) for name, x in plain.items() if not isinstance(x, torch.dtype)}
        op, formula = _taking(names, OPS[self.op], ours), _taking(names, info.formula, given)
        if not fill.rounds:
            return Problem(inputs, op, formula, 0)
        outputs, is_8bit = _dry_run(op, inputs)
        is_8bit |= "quant" in plain  # a forced route may serve it in 8 bits where `auto` does not
        counted = {name: x.values if isinstance(x, Quantized) else x for name, x in plain.items()}
        # Hard values saturate a softmax, whose gradients are then rounding errors.
        has_gradients = fill.input not in (VALUES if info.flops(counted) else NOT_FINITE)
        problem = Problem(
            inputs,
            op,
            formula,
            least_bytes=bytes_of(*ours.values(), outputs) + info.extra_bytes(counted),
            flops=info.flops(counted),
            workload=varied,
            arguments=plain,
            checked=info.checked and _taking(names, partial(info.checked, plain), ours),
            without_8_bits=cache(partial(self.build, replace(fill, rounds=False))) if is_8bit else None,
            tokenwise=_tokenwise(info, names, given) if info.is_tokenwise(plain) and not is_8bit else None,
            backward_kernel=info.backward_kernel and has_gradients and not is_8bit and inputs[0].is_floating_point(),
            exact=info.exact and not is_8bit,
            capturable=info.capturable,
            input=fill.input,
        )
        return _quantizing(problem) if is_8bit and any(x.itemsize == 1 for x in outputs) else problem


class EightBits(Workload):
    """The last field of a kind that has a form without 8 bits too."""

    bits: str = "int8"


class Int8Scores(OpWorkload):
    """The first base of a kind of attention that is called with `quant`."""

    def call(self, new: New) -> Arguments:
        return super().call(new) | {"quant": "int8"}


def quant_if_rounding(like: str, call: Arguments, fill: Filler) -> str | None:
    return like if fill.rounds else None


def dtype_of_bits(workload: Any) -> Any:
    """The dtype that its `bits` name, or None if it has none."""
    if not hasattr(workload, "bits"):
        return None
    check_choice("bits", workload.bits, tuple(EIGHT_BITS_BY_NAME))
    return EIGHT_BITS_BY_NAME[workload.bits]


def without_defaults(op: str, arguments: Arguments) -> Arguments:
    """Those that a caller would have to give, in the op's order. An unknown one stays, for the op to refuse."""
    defaults = {name: parameter.default for name, parameter in signature(OPS[op]).parameters.items()}
    ordered = {name: arguments[name] for name in defaults if name in arguments} | arguments
    return {
        name: x for name, x in ordered.items() if type(x) is not type(defaults.get(name)) or x != defaults.get(name)
    }


def _drawn(info: OpInfo, name: str, like: Any, call: Arguments, fill: Filler) -> Pair:
    if not isinstance(like, Tensor):
        value = info.draws[name](like, call, fill) if name in info.draws else like
        return value if isinstance(value, Pair) else Pair(value, value)
    # A NaN among attention's values would spoil every row.
    is_hard = fill.input in VALUES and name in info.activations[: 1 if fill.input in NOT_FINITE else None]
    harden = VALUES[fill.input] if is_hard and (like.is_floating_point() or not info.exact) else lambda x: x
    if like.dtype in EIGHT_BITS and not info.exact:
        values = harden(info.draws.get(name, normal())(torch.empty_like(like, dtype=fill.dtype), call, fill))
        rounded = Quantized(*(laid_out(x, fill.input) for x in quantize(values, like.dtype))) if fill.rounds else values
        return Pair(rounded, rounded)
    # An axis that was expanded has one entry in memory.
    own = like[tuple(slice(1 if step == 0 else None) for step in like.stride())]
    if name in info.draws:
        values = info.draws[name](own, call, fill)
    else:
        values = normal()(own, call, fill) if like.is_floating_point() else fill.integers(100, *own.shape)
    if not isinstance(values, Tensor):
        return Pair(values, values)
    dtype = values.dtype if values.is_floating_point() else like.dtype
    laid = torch.empty_strided(own.shape, own.stride(), dtype=dtype, device=fill.device).copy_(harden(values))
    laid = laid_out(laid, fill.input)
    laid = laid if laid.shape == like.shape else laid.expand(like.shape)
    return Pair(laid, laid if values.device.type == fill.device.type else values.expand(like.shape))


def _for_the_formula(value: Any, fill: Filler) -> Any:
    if not isinstance(value, Quantized):
        return value
    return lambda first, *others: value.dequantize(first.dtype if first.itemsize == 8 else fill.dtype)


def _taking(names: list[str], function: Callable[..., Any], arguments: Arguments) -> Function:
    """`function` of the tensors called `names`, by position."""
    derived = {name: value for name, value in arguments.items() if callable(value)}

    def run(*inputs: Tensor) -> Any:
        given = arguments.copy()
        for place, name in enumerate(names):
            given[name] = inputs[place]
        for name, derive in derived.items():
            given[name] = derive(*inputs)
        return function(**given)

    return run


def _dry_run(op: Function, inputs: tuple[Tensor, ...]) -> tuple[list[Tensor], bool]:
    """Empty results, and whether the call is in 8 bits. It is checked, but nothing runs, and no other tool sees it."""
    in_8_bits = []

    def fake(routing: Routing, plan: Plan) -> Plan:
        in_8_bits.append(routing.op.is_8bit(routing.request.call))
        return routing.op.fake

    with replanning(backend=TWIN, hooks={Routing: (fake,)}):
        return outputs_of(op(*inputs)), any(in_8_bits)


def _tokenwise(info: OpInfo, names: list[str], given: Arguments) -> Tokenwise:
    axes = {name: axis for name, axis in info.token_axes(given).items() if given.get(name) is not None}

    def formula(tokens: slice) -> Function:
        some = {name: given[name].movedim(axis, 0)[tokens].movedim(0, axis) for name, axis in axes.items()}
        return _taking(names, info.formula, given | some)

    return Tokenwise(len(axes.keys() & names), formula)


def _quantizing(plain: Problem) -> Problem:
    """For a problem whose op gives in 8 bits the last output of its formula."""

    def formula(*inputs: Tensor) -> list[Tensor]:
        *others, y = outputs_of(plain.formula(*inputs))
        return [*others, widened(y), y.abs()]  # a step of INT8 is within bfloat16's rounding

    def checked(*inputs: Tensor) -> list[Tensor]:
        *others, values, scales = outputs_of(plain.op(*inputs))
        exact = outputs_of(plain.formula(*(x.double() for x in inputs)))[-1]
        largest = (scales * EIGHT_BITS[values.dtype]).where(exact.any(-1, keepdim=True), 0)  # zeros take any scale
        sizes = exact.abs().nan_to_num(0, 0)  # a row's largest may err by as much as any element of it
        shifted = sizes + (largest - sizes.amax(-1, keepdim=True))
        return [*others, nearest_source(Quantized(values, scales), exact).float(), shifted.to(inputs[0].dtype)]

    return replace(plain, formula=formula, checked=checked)
