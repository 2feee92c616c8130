"""The most likely token of each row of logits, with its probability."""

from dataclasses import dataclass
from functools import partial

from kinetrope import ops
from kinetrope.bench import formulas
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of


@dataclass(frozen=True)
class Confidence:
    tokens: int
    vocabulary: int
    temperature: float = 1.0

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.vocabulary}"

    def build(self, fill: Filler) -> Problem:
        logits = fill.normal(self.tokens, self.vocabulary, std=3)
        return Problem(
            (logits,),
            partial(ops.token_confidence, temperature=self.temperature),
            partial(formulas.token_confidence, temperature=self.temperature),
            least_bytes=bytes_of(logits) + (8 + 4) * self.tokens,
        )
