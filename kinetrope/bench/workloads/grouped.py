"""The routed experts' linear layers, on rows that are sorted by expert."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope.bench.accuracy import Function
from kinetrope.bench.peers import COMPILE, Absent, absent
from kinetrope.bench.routes import serves
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case


def grouped_linear(x: Tensor, weight: Tensor, ends: Sequence[int]) -> Tensor:
    """One product for each group that has rows, as the models' own loops over experts make."""
    y = x.new_zeros(len(x), weight.shape[1])
    for group, (start, end) in enumerate(pairwise([0, *ends])):
        if start < end or not group:
            y[start:end] = x[start:end] @ weight[group].T
    return y


@dataclass(frozen=True)
class Grouped(Workload):
    rows: int  # pairs of a token and an expert
    groups: int
    inputs: int
    outputs: int

    traits = Traits(lengths=("rows", "groups"))

    @property
    def shape(self) -> str:
        return f"{self.rows}×{self.inputs}→{self.outputs}, {self.groups} groups"

    def ends(self) -> Tensor:
        """Every set of inputs is routed alike, so that each costs the same."""
        routed = torch.randint(self.groups, (self.rows,), generator=torch.Generator().manual_seed(0))
        return routed.bincount(minlength=self.groups).cumsum(0)

    @property
    def groups_used(self) -> int:
        return int(self.ends().unique().count_nonzero())

    def build(self, fill: Filler) -> Problem:
        x = fill.normal(self.rows, self.inputs)
        weight = fill.normal(self.groups, self.outputs, self.inputs, std=self.inputs**-0.5)
        ends = self.ends().to(fill.device, torch.int32)
        problem = Problem(
            (x, weight),
            partial(ops.grouped_linear, ends=ends),
            partial(grouped_linear, ends=self.ends().tolist()),
            least_bytes=bytes_of(x) + self.groups_used * bytes_of(weight[0]) + self.rows * self.outputs * x.itemsize,
            flops=2 * self.rows * self.inputs * self.outputs,
        )

        def torchs_product() -> Function:
            if not serves("grouped-mm", problem):
                raise Absent("has no kernel for this device, dtype or width")
            return lambda x, weight: F.grouped_mm(x, weight.mT, offs=ends)

        not_compiled = absent("would compile one routing into the graph")
        return replace(problem, peers={"grouped-mm": torchs_product, COMPILE: not_compiled})


def cases() -> Iterator[Case]:
    for name, real in {
        "llada2/gate-up": Grouped(256, 256, 2048, 1024),
        "llada2/down": Grouped(256, 256, 512, 2048),
        "llada2/prompt": Grouped(16384, 256, 2048, 1024),
    }.items():
        medium, small = {"rows": real.rows // 32, "groups": 8}, {"rows": 5 if real.rows < 1024 else 70, "groups": 3}
        yield make_case("grouped_linear", name, real, medium, {**small, "outputs": 80})
