"""The most likely token of each row of logits, with its probability."""

from typing import Any

import torch
from torch import Tensor

from kinetrope.ops.confidence import formula
from kinetrope.verify.builder import INFOS, Arguments, New, OpInfo, OpWorkload, normal
from kinetrope.verify.problem import Filler


def _logits(like: Tensor, call: Arguments, fill: Filler) -> Tensor:
    logits = normal(std=3)(like, call, fill)
    if fill.input == "masked":  # whole tiles of tokens that a sampler forbids
        logits[..., : like.shape[-1] // 2] = -torch.inf
    return logits


INFOS["token_confidence"] = OpInfo(
    formula.token_confidence,
    draws={"logits": _logits},
    activations=("logits",),
    variations={"masked": {}, "temperature": {"temperature": 0.6}, "past-a-tile": {"tokens": 5, "vocabulary": 1025}},
    token_axes=lambda call: {"logits": -2},
)


class Confidence(OpWorkload):
    tokens: int
    vocabulary: int
    temperature: float = 1.0

    op, pattern, length_fields = "token_confidence", "{tokens}×{vocabulary}", ("tokens",)

    def call(self, new: New) -> Arguments:
        return {"logits": new(self.tokens, self.vocabulary), "temperature": self.temperature}


ROWS: list[Any] = [("llada2", Confidence(32, 157184), {}, {"tokens": 4})]
