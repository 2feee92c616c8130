"""The one rule for how wrong a result may be. No tolerance is picked by hand.

The oracle is the op's plain formula in float64.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kinetrope.ops.quantize.op import Quantized

Function = Callable[..., Tensor | Sequence[Tensor | None]]

_PIECE_ELEMENTS = 2**25  # 256 MiB of float64


@dataclass(frozen=True)
class Accuracy:
    error: float  # the largest, against float64; infinite for a NaN or a wrong shape
    allowed: float
    misfit: str | None = None  # how its dtype or shape is wrong

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        return self.misfit or f"error {self.error:.2e}, allowed {self.allowed:.2e}"


@dataclass(frozen=True)
class Tokenwise:
    """A formula that treats each token apart, so that its float64 form, which is large, can take a few at a time."""

    inputs: int  # how many leading inputs have their tokens on axis 1, as all outputs do
    formula: Callable[[slice], Function]  # for those tokens


def judge(result: Tensor, plain: Tensor, oracle: Tensor, *, exact: bool = False) -> Accuracy:
    """A result may err twice as much as the plain formula does in its dtype, plus four units in the last place of
    the largest output. An `exact` or integer one may not err at all."""
    return _rule(result, plain, _distances(result, plain, oracle), exact)


def _distances(result: Tensor, plain: Tensor, oracle: Tensor) -> Tensor:
    """How far the result, the plain formula and 0 are from the oracle, at most."""
    if result.shape != oracle.shape or oracle.numel() == 0:
        return torch.tensor([0.0 if result.shape == oracle.shape else math.inf, 0.0, 0.0], dtype=torch.float64)
    far = [(x.detach().double() - oracle.detach()).abs().max() for x in (result, plain, oracle.new_zeros(()))]
    return torch.stack(far).cpu()


def _rule(result: Tensor, plain: Tensor, distances: Tensor, exact: bool) -> Accuracy:
    if result.shape != plain.shape or result.dtype != plain.dtype:
        found, expected = (f"{x.dtype} {list(x.shape)}" for x in (result, plain))
        return Accuracy(math.inf, 0.0, f"it returned {found}, where the op returns {expected}")
    error, plain_error, largest = distances.tolist()
    if not result.is_floating_point() or result.numel() == 0:
        return Accuracy(error, 0.0)
    limits = torch.finfo(result.dtype)
    last_place = limits.eps * 2.0 ** math.floor(math.log2(max(largest, limits.smallest_normal)))
    # Where the plain formula overflows, it earns the result no room.
    allowed = 0.0 if exact else 2 * (plain_error if math.isfinite(plain_error) else 0.0) + 4 * last_place
    return Accuracy(math.inf if math.isnan(error) else error, allowed)


def compare(
    op: Function,
    formula: Function,
    inputs: Sequence[Tensor],
    *,
    backward: bool = False,
    exact: bool = False,
    tokenwise: Tokenwise | None = None,
) -> list[Accuracy]:
    """Judge each output of `op(*inputs)` or, with `backward`, each input's gradient.

    `formula` is the plain one. It computes in its inputs' dtype, so given them in float64 it is the oracle.
    """
    directions: list[Tensor] = []  # the outputs' gradients

    @torch.set_grad_enabled(backward or torch.is_grad_enabled())
    def run(function: Function, arguments: Sequence[Tensor], tokens: Any = ...) -> list[Tensor]:
        if not backward:
            return outputs_of(function(*arguments))
        leaves = [x.detach().requires_grad_() for x in arguments]
        outputs = outputs_of(function(*leaves))
        if not directions:
            generator = torch.Generator(outputs[0].device).manual_seed(0)
            directions.extend(torch.randn(y.shape, generator=generator, device=y.device).to(y.dtype) for y in outputs)
        # Copies, since a user's backward may work in place on them.
        cast = [direction[tokens].to(y.dtype, copy=True) for direction, y in zip(directions, outputs, strict=True)]
        return list(torch.autograd.grad(outputs, leaves, cast))

    results, plains = run(op, inputs), run(formula, inputs)
    if len(results) != len(plains):
        raise ValueError(f"the result must have {len(plains)} tensors, got {len(results)}")
    if tokenwise is None or inputs[0].numel() <= _PIECE_ELEMENTS:
        oracles = run(formula, [x.double() for x in inputs])
        return [judge(*three, exact=exact) for three in zip(results, plains, oracles, strict=True)]

    found = torch.zeros(len(results), 3, dtype=torch.float64)
    summed: dict[int, Tensor] = {}  # the gradients of inputs that all tokens share
    step = max(_PIECE_ELEMENTS * inputs[0].shape[1] // inputs[0].numel(), 1)
    for start in range(0, inputs[0].shape[1], step):
        tokens = slice(None), slice(start, start + step)
        arguments = [(x[tokens] if place < tokenwise.inputs else x).double() for place, x in enumerate(inputs)]
        oracles = run(tokenwise.formula(tokens[1]), arguments, tokens)
        for place, (result, plain, oracle) in enumerate(zip(results, plains, oracles, strict=True)):
            if backward and place >= tokenwise.inputs:
                summed[place] = summed.get(place, 0) + oracle
            else:
                found[place] = found[place].maximum(_distances(result[tokens], plain[tokens], oracle))
    for place, oracle in summed.items():
        found[place] = _distances(results[place], plains[place], oracle)
    return [_rule(*three, exact) for three in zip(results, plains, found, strict=True)]


def outputs_of(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [x for part in result or () for x in outputs_of(part)]


def worst(accuracies: Sequence[Accuracy]) -> Accuracy:
    """The one that uses most of its allowance."""
    return max(accuracies, key=lambda x: x.error / x.allowed if x.allowed else math.inf if x.error else 0.0)


def nearest_source(rows: Quantized, exact: Tensor) -> Tensor:
    """Of all the numbers that round to these rows, those nearest to `exact`.

    A value within a rounding error of a midpoint may go either way, and so differ from any formula's by a whole step.
    """
    values = rows.values.double()
    step = 1 if rows.values.dtype is torch.int8 else values.abs().clamp(min=2**-6).log2().floor().exp2() / 8
    return exact.clamp((values - step / 2) * rows.scales, (values + step / 2) * rows.scales)
