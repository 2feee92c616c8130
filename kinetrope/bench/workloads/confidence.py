"""The most likely token of each row of logits, with its probability."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case


def token_confidence(logits: Tensor, *, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    probabilities = (wide if temperature in (0, 1) else wide / temperature).softmax(-1)
    tokens = logits.argmax(-1)
    return tokens, probabilities.gather(-1, tokens[..., None])[..., 0]


@dataclass(frozen=True)
class Confidence(Workload):
    tokens: int
    vocabulary: int
    temperature: float = 1.0

    traits = Traits(lengths=("tokens",))

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.vocabulary}"

    def build(self, fill: Filler) -> Problem:
        logits = fill.normal(self.tokens, self.vocabulary, std=3)
        return Problem(
            (logits,),
            partial(ops.token_confidence, temperature=self.temperature),
            partial(token_confidence, temperature=self.temperature),
            least_bytes=bytes_of(logits) + (8 + 4) * self.tokens,
        )


def cases() -> Iterator[Case]:
    yield make_case("token_confidence", "llada2", Confidence(32, 157184), {}, {"tokens": 2})
