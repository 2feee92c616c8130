"""The most likely token of each row, and how likely it is."""

from typing import Any

import torch
from torch import Tensor

from kinetrope import kernels
from kinetrope.ops._checks import FLOATS, check_number, check_tensor, widened
from kinetrope.ops._dispatch import Op

LARGEST_VOCABULARY = 1 << 24


def token_confidence(logits: Tensor, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    """Each row's argmax, the lowest on a tie, and its probability under `softmax(logits / temperature)`.

    The logits are read once, and the softmax is never stored. The tokens are int64 `[...]`, and the probabilities
    float32 `[...]` (float64 for float64). A logit of −inf is a token ruled out. A row that softmax turns to NaN gets a
    NaN probability, and still a token of the vocabulary.

    Args:
        logits: `[...,V]`, with V from 1 to 2²⁴.
        temperature: 0 means unscaled, as 1 does.
    """
    check_number("temperature", temperature, least=0)
    # Past these the result no longer changes, and the reciprocal would leave float32.
    temperature = min(max(float(temperature), 1e-30), 1e30) if temperature else 1.0
    probabilities, tokens = _CONFIDENCE((logits,), (temperature,))
    return tokens, probabilities


def _twin(logits: Tensor, temperature: float) -> list[Tensor]:
    best, tokens = logits.max(-1)
    below = logits - widened(best)[..., None]
    return [(below if temperature == 1 else below.div_(temperature)).exp_().sum(-1).reciprocal(), tokens]


def _check(logits: Tensor, temperature: float) -> None:
    check_tensor("logits", logits, FLOATS)
    if logits.dim() == 0 or not 1 <= logits.shape[-1] <= LARGEST_VOCABULARY:
        raise ValueError(f"logits must have shape [...,V], V from 1 to {LARGEST_VOCABULARY}, got {list(logits.shape)}")


def _fake(logits: Tensor, temperature: float) -> list[Tensor]:
    return [logits.new_empty(logits.shape[:-1], dtype=dtype) for dtype in (torch.float32, torch.int64)]


def _save(ctx: Any, inputs: tuple[Tensor, float], output: list[Tensor]) -> None:
    ctx.save_for_backward(inputs[0], *output)
    ctx.temperature = inputs[1]


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor, None]:
    logits, probabilities, tokens = ctx.saved_tensors
    weight = (grads[0] * probabilities / ctx.temperature)[..., None]
    spread = -weight * (logits.float() / ctx.temperature).softmax(-1)
    return spread.scatter_add(-1, tokens[..., None], weight).to(logits.dtype), None


_CONFIDENCE = Op(
    "token_confidence",
    "Tensor logits",
    "float temperature",
    planner=lambda: kernels.confidence.plan_confidence,
    fake=_fake,
    twin=_twin,
    check=_check,
)
_CONFIDENCE.operator.register_autograd(_backward, setup_context=_save)
