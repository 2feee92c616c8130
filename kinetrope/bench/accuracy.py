"""The one rule for how wrong a result may be. No tolerance is picked by hand."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[..., Tensor | Sequence[Tensor | None]]


@dataclass(frozen=True)
class Accuracy:
    error: float  # the largest, against float64; infinite for a NaN or a wrong shape
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    @property
    def share(self) -> float:
        """How much of the allowance is used."""
        return self.error / self.allowed if self.allowed else math.inf if self.error else 0.0


def judge(result: Tensor, plain: Tensor, oracle: Tensor, *, exact: bool = False) -> Accuracy:
    """A result may err twice as much as the plain formula does in its dtype, plus four units in the last place of
    the largest output. An `exact` or integer one may not err at all."""
    if result.shape != oracle.shape or result.dtype != plain.dtype:
        return Accuracy(math.inf, 0.0)
    if oracle.numel() == 0:
        return Accuracy(0.0, 0.0)
    error, plain_error, largest = (
        float((x.detach().double() - oracle.detach()).abs().max()) for x in (result, plain, oracle.new_zeros(()))
    )
    if not result.is_floating_point():
        return Accuracy(error, 0.0)
    limits = torch.finfo(result.dtype)
    last_place = limits.eps * 2.0 ** math.floor(math.log2(max(largest, limits.smallest_normal)))
    # Where the plain formula overflows, it earns the result no room.
    allowed = 0.0 if exact else 2 * (plain_error if math.isfinite(plain_error) else 0.0) + 4 * last_place
    return Accuracy(math.inf if math.isnan(error) else error, allowed)


def compare(
    op: Function, formula: Function, inputs: Sequence[Tensor], *, backward: bool = False, exact: bool = False
) -> list[Accuracy]:
    """Judge each output of `op(*inputs)` or, with `backward`, each input's gradient.

    `formula` is the plain one. It computes in its inputs' dtype, so given them in float64 it is the oracle.
    """
    runs = [(op, inputs), (formula, inputs), (formula, [x.double() for x in inputs])]
    if not backward:
        results = [outputs_of(function(*arguments)) for function, arguments in runs]
    else:
        results, weights = [], None
        for function, arguments in runs:
            leaves = [x.detach().requires_grad_() for x in arguments]
            outputs = outputs_of(function(*leaves))
            if weights is None:
                generator = torch.Generator(outputs[0].device).manual_seed(0)
                weights = [torch.randn(y.shape, generator=generator, device=y.device).to(y.dtype) for y in outputs]
            cast = [weight.to(y.dtype) for weight, y in zip(weights, outputs, strict=True)]
            results.append(list(torch.autograd.grad(outputs, leaves, cast)))
    return [judge(*three, exact=exact) for three in zip(*results, strict=True)]


def outputs_of(result: Tensor | Sequence[Tensor | None]) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [output for output in result if output is not None]


def worst(accuracies: Sequence[Accuracy]) -> Accuracy:
    return max(accuracies, key=lambda accuracy: accuracy.share)
