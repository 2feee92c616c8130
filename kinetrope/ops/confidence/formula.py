"""The formula of `token_confidence`."""

import torch
from torch import Tensor


def token_confidence(logits: Tensor, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    probabilities = (wide if temperature in (0, 1) else wide / temperature).softmax(-1)
    tokens = logits.argmax(-1)
    return tokens, probabilities.gather(-1, tokens[..., None])[..., 0]
