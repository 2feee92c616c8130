"""The most likely token of each row of logits, with its probability."""

from typing import Any

from kinetrope.ops.confidence import formula
from kinetrope.verify.builder import INFOS, Arguments, New, OpInfo, OpWorkload, normal

INFOS["token_confidence"] = OpInfo(
    formula.token_confidence, draws={"logits": normal(std=3)}, token_axes=lambda call: {"logits": -2}
)


class Confidence(OpWorkload):
    tokens: int
    vocabulary: int
    temperature: float = 1.0

    op, pattern, length_fields = "token_confidence", "{tokens}×{vocabulary}", ("tokens",)

    def call(self, new: New) -> Arguments:
        return {"logits": new(self.tokens, self.vocabulary), "temperature": self.temperature}


ROWS: list[Any] = [("llada2", Confidence(32, 157184), {}, {"tokens": 2})]
