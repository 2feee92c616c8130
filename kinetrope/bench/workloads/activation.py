"""An MLP's activation."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case


def activation(
    x: Tensor, function: str, *, up: Tensor | None = None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    x = x if bias is None else x + bias.unsqueeze(-2)
    x = x if residual is None else x + residual
    y = F.gelu(x, approximate="tanh") if function == "gelu_tanh" else getattr(F, function)(x)
    return y if up is None else y * up


@dataclass(frozen=True)
class Activation(Workload):
    tokens: int
    width: int
    function: str
    batch: int = 1
    gated: bool = False

    traits = Traits(lengths=("batch", "tokens"))

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.tokens}×{self.width}"

    def build(self, fill: Filler, quantize: torch.dtype | None = None) -> Problem:
        halves = fill.normal(self.batch, self.tokens, 1 + self.gated, self.width, std=2).unbind(2)
        return Problem(
            halves,
            lambda x, up=None: ops.activation(x, self.function, up=up, quantize=quantize),
            lambda x, up=None: activation(x, self.function, up=up),
            least_bytes=bytes_of(halves[0], *halves),
        )


@dataclass(frozen=True)
class AfterConvolution(Activation):
    def build(self, fill: Filler, quantize: torch.dtype | None = None) -> Problem:
        x, residual = fill.normal(2, self.batch, self.tokens, self.width)
        return Problem(
            (x, residual, fill.normal(self.width)),
            lambda x, residual, bias: ops.activation(x, self.function, bias=bias, residual=residual, quantize=quantize),
            lambda x, residual, bias: activation(x, self.function, bias=bias, residual=residual),
            least_bytes=3 * bytes_of(x),
        )


def cases() -> Iterator[Case]:
    for name, real in {
        "waypoint": Activation(512, 8192, "silu"),
        "smolvlm": Activation(1024, 3072, "gelu_tanh", batch=17),
        "llada2": Activation(32, 5120, "silu", gated=True),
        "waypoint/decoder": AfterConvolution(16384, 64, "relu", batch=4),
    }.items():
        yield make_case("activation", name, real, {"batch": 1}, {"tokens": 3, "batch": 2})
