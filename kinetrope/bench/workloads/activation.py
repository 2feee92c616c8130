"""An MLP's activation."""

from dataclasses import dataclass

from kinetrope import ops
from kinetrope.bench import formulas
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of


@dataclass(frozen=True)
class Activation:
    tokens: int
    width: int
    function: str
    batch: int = 1
    gated: bool = False

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.tokens}×{self.width}"

    def build(self, fill: Filler) -> Problem:
        halves = fill.normal(self.batch, self.tokens, 1 + self.gated, self.width, std=2).unbind(2)
        return Problem(
            halves,
            lambda x, up=None: ops.activation(x, self.function, up=up),
            lambda x, up=None: formulas.activation(x, self.function, up=up),
            least_bytes=bytes_of(halves[0], *halves),
        )
