"""The most likely token of each row, and how likely it is."""

import torch
from torch import Tensor

from kinetrope._checks import FLOATS, check_number, check_tensor
from kinetrope._tensors import needs_gradients, widened
from kinetrope.kernels.confidence.call import ConfidenceCall
from kinetrope.runtime import Op, own_routes, public

LARGEST_VOCABULARY = 1 << 24


@public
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
    probabilities, tokens = _CONFIDENCE(ConfidenceCall(logits, temperature))
    return tokens, probabilities


def _twin(call: ConfidenceCall) -> list[Tensor]:
    logits, temperature = call.logits, call.temperature
    if needs_gradients(logits):
        logits = widened(logits)  # the best logit's gradient has two terms that nearly cancel
    best, tokens = logits.max(-1)
    below = logits - widened(best)[..., None]
    return [(below if temperature == 1 else below.div_(temperature)).exp_().sum(-1).reciprocal(), tokens]


def _check(call: ConfidenceCall) -> None:
    logits = call.logits
    check_tensor("logits", logits, FLOATS)
    if logits.dim() == 0 or not 1 <= logits.shape[-1] <= LARGEST_VOCABULARY:
        raise ValueError(f"logits must have shape [...,V], V from 1 to {LARGEST_VOCABULARY}, got {list(logits.shape)}")


def _fake(call: ConfidenceCall) -> list[Tensor]:
    return [call.logits.new_empty(call.logits.shape[:-1], dtype=dtype) for dtype in (torch.float32, torch.int64)]


_ROUTES = own_routes(_twin, "forward:plan_confidence", "cpu:plan_confidence")
_CONFIDENCE = Op("token_confidence", ConfidenceCall, _ROUTES, fake=_fake, check=_check)
