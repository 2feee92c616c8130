"""The routed experts' linear layers, on rows that are sorted by expert."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from kinetrope import ops
from kinetrope.bench import formulas
from kinetrope.bench.accuracy import Function
from kinetrope.bench.peers import Absent
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of
from kinetrope.ops._grouped import grouped_mm_serves


@dataclass(frozen=True)
class Grouped:
    rows: int  # pairs of a token and an expert
    groups: int
    inputs: int
    outputs: int

    @property
    def shape(self) -> str:
        return f"{self.rows}×{self.inputs}→{self.outputs}, {self.groups} groups"

    def build(self, fill: Filler) -> Problem:
        x = fill.normal(self.rows, self.inputs)
        weight = fill.normal(self.groups, self.outputs, self.inputs, std=self.inputs**-0.5)
        # Every set of inputs is routed alike, so that each costs the same.
        routed = torch.randint(self.groups, (self.rows,), generator=torch.Generator().manual_seed(0))
        counts = routed.bincount(minlength=self.groups)
        ends = counts.cumsum(0).to(fill.device, torch.int32)

        def torchs_product() -> Function:
            if not grouped_mm_serves(weight):
                raise Absent("has no kernel for this device, dtype or width")
            return lambda x, weight: F.grouped_mm(x, weight.mT, offs=ends)

        def loop_only() -> Function:
            raise Absent("would compile one routing into the graph")

        return Problem(
            (x, weight),
            partial(ops.grouped_linear, ends=ends),
            partial(formulas.grouped_linear, ends=counts.cumsum(0).tolist()),
            least_bytes=bytes_of(x)
            + int(counts.count_nonzero()) * bytes_of(weight[0])
            + self.rows * self.outputs * x.itemsize,
            flops=2 * self.rows * self.inputs * self.outputs,
            peers={"grouped-mm": torchs_product, "compile": loop_only},
        )
