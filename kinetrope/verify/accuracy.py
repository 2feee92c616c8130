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
from kinetrope.verify.hard import USUAL, laid_out

Function = Callable[..., Tensor | Sequence[Tensor | None]]

_PIECE_ELEMENTS = 2**25  # 256 MiB of float64


@dataclass(frozen=True)
class Accuracy:
    error: float  # against float64, in the row nearest to its limit; infinite for a NaN or a wrong shape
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


def _distances(result: Tensor, plain: Tensor, oracle: Tensor, width: int | None) -> Tensor:
    """How far the result, the plain formula and 0 are from the oracle, at most: in each row of this width, or in all.

    Where a row of the oracle is spoilt by a NaN or an overflow, the result's need only be spoilt too.
    """
    if result.shape != oracle.shape or oracle.numel() == 0:
        return torch.zeros(3, 1, dtype=torch.float64)
    result, plain, oracle = (x.detach().reshape(-1, width or x.numel()) for x in (result, plain, oracle))
    far = [(x.double() - oracle).where(x != oracle, 0).abs().amax(1) for x in (result, plain)]
    if width:
        swallowed = far[0].new_zeros(()).where(~result.isfinite().all(1), math.inf)
        far[0] = far[0].where((oracle < math.inf).all(1), swallowed)
    return torch.stack([*far, oracle.double().nan_to_num(0, 0, 0).abs().amax(1)]).cpu()


def _rule(result: Tensor, plain: Tensor, distances: Tensor, exact: bool, backward: bool) -> Accuracy:
    """A result may err twice as much as the plain formula does in its dtype, plus four units in the last place of
    the row's largest output. An `exact` or integer one may not err at all.

    Each row gets the plain formula's worst error relative to a row's size, since its error in that very row may be
    small by luck. A row of a gradient may be nothing but cancellation, and so counts as no smaller than the median.
    """
    if result.shape != plain.shape or result.dtype != plain.dtype:
        found, expected = (f"{x.dtype} {list(x.shape)}" for x in (result, plain))
        return Accuracy(math.inf, 0.0, f"it returned {found}, where the op returns {expected}")
    # Where the plain formula overflows, it earns the result no room.
    errors, plain_errors, sizes = distances[0].nan_to_num(math.inf, math.inf), *distances[1:].nan_to_num(0, 0)
    if exact or not result.is_floating_point():
        return Accuracy(float(errors.max()), 0.0)
    limits = torch.finfo(result.dtype)
    sizes = sizes.clamp(min=max(float(sizes.median()) * backward, limits.smallest_normal))
    shared = (plain_errors / sizes).where(distances[2] > 0, 0).max() * sizes
    allowed = 2 * shared.clamp(plain_errors, plain_errors.max()) + 4 * limits.eps * sizes.log2().floor().exp2()
    row = (errors / allowed).argmax()
    return Accuracy(float(errors[row]), float(allowed[row]))


def compare(
    op: Function,
    formula: Function,
    inputs: Sequence[Tensor],
    *,
    backward: bool = False,
    exact: bool = False,
    tokenwise: Tokenwise | None = None,
    by_row: bool = False,
    input: str = USUAL,
    nudge: float = 0.0,
) -> list[Accuracy]:
    """Judge each output of `op(*inputs)` or, with `backward`, each input's gradient.

    Args:
        formula: the plain one. It computes in its inputs' dtype, so given them in float64 it is the oracle.
        by_row: judge each row of the last axis by its own size, so that a large one hides nothing.
        input: the outputs' gradients take this hard input's layout.
        nudge: an error also passes if a relative change of this size in the inputs would make it.
    """
    directions: list[Tensor] = []  # the outputs' gradients

    @torch.set_grad_enabled(backward or torch.is_grad_enabled())
    def run(function: Function, arguments: Sequence[Tensor], tokens: Any = ...) -> list[Tensor]:
        if not backward:
            return outputs_of(function(*arguments))
        leaves = [x.detach().requires_grad_() for x in arguments]
        outputs = outputs_of(function(*leaves))
        if not directions:  # seed 0 repeats the first input, along which each row of a norm's gradient cancels
            directions.extend(x.to(y.dtype) for x, y in zip(_noise(outputs, seed=int(by_row)), outputs, strict=True))
        # Copies, since a user's backward may work in place on them.
        cast = [direction[tokens].to(y.dtype, copy=True) for direction, y in zip(directions, outputs, strict=True)]
        return list(torch.autograd.grad(outputs, leaves, [laid_out(x, input) for x in cast]))

    results, plains = run(op, inputs), run(formula, inputs)
    if len(results) != len(plains):
        raise ValueError(f"the result must have {len(plains)} tensors, got {len(results)}")
    # A result with one axis has a number for each token, and a gradient with one axis is one row.
    widths = [(y.shape[-1:].numel() if y.dim() > 1 or backward else 1) if by_row else None for y in plains]
    if tokenwise is None or inputs[0].numel() <= _PIECE_ELEMENTS or nudge:
        oracles = run(formula, [x.double() for x in inputs])
        found = list(map(_distances, results, plains, oracles, widths))
        if nudge:
            moved = run(formula, [x * (1 + nudge * by.double()) for x, by in zip(inputs, _noise(inputs), strict=True)])
            for rows, other in zip(found, map(_distances, results, moved, oracles, widths), strict=True):
                rows[1] = rows[1].nan_to_num(0, 0).fmax(other[1])
        if by_row and any(y.isnan().any() for y in oracles):  # no choice among NaNs is right
            found = [rows if y.is_floating_point() else rows.zero_() for rows, y in zip(found, plains, strict=True)]
        return [_rule(*three, exact, backward) for three in zip(results, plains, found, strict=True)]

    pieces: list[list[Tensor]] = [[] for _ in results]
    summed: dict[int, Tensor] = {}  # the gradients of inputs that all tokens share
    step = max(_PIECE_ELEMENTS * inputs[0].shape[1] // inputs[0].numel(), 1)
    for start in range(0, inputs[0].shape[1], step):
        tokens = slice(None), slice(start, start + step)
        arguments = [(x[tokens] if place < tokenwise.inputs else x).double() for place, x in enumerate(inputs)]
        for place, oracle in enumerate(run(tokenwise.formula(tokens[1]), arguments, tokens)):
            if backward and place >= tokenwise.inputs:
                summed[place] = summed.get(place, 0) + oracle
                pieces[place] = [_distances(results[place], plains[place], summed[place], widths[place])]
            else:
                pieces[place].append(_distances(results[place][tokens], plains[place][tokens], oracle, widths[place]))
    found = [torch.cat(each, 1) if by_row else torch.stack(each).amax(0) for each in pieces]
    return [_rule(*three, exact, backward) for three in zip(results, plains, found, strict=True)]


def _noise(like: Sequence[Tensor], seed: int = 2) -> list[Tensor]:
    generator = torch.Generator(like[0].device).manual_seed(seed)
    return [torch.randn(x.shape, generator=generator, device=x.device) for x in like]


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
