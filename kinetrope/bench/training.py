"""Any op's forward and backward together, as one workload for `bench --backward`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from kinetrope.bench.accuracy import Function, outputs_of
from kinetrope.bench.peers import COMPILE
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Workload, bytes_of


@dataclass(frozen=True)
class Training(Workload):
    forward: Workload

    @property
    def shape(self) -> str:
        return self.forward.shape

    def build(self, fill: Filler) -> Problem:
        problem = self.forward.build(fill)
        eager = problem.eager or problem.formula
        directions = [fill.normal(*y.shape, dtype=y.dtype) for y in outputs_of(problem.op(*problem.inputs))]

        def gradients(function: Function, *inputs: Tensor) -> Sequence[Tensor]:
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in inputs]
                return torch.autograd.grad(outputs_of(function(*leaves)), leaves, directions)

        def differentiated(set_up: Callable[[], Function]) -> Function:
            return partial(gradients, set_up())

        peers = {COMPILE: lambda: torch.compile(problem.compilable or eager, dynamic=False), **problem.peers}
        return Problem(
            problem.inputs,
            partial(gradients, problem.op),
            partial(gradients, eager),
            # The backward reads the outputs' gradients and writes the inputs'. Each product needs two more.
            least_bytes=problem.least_bytes + bytes_of(*directions, *problem.inputs),
            flops=3 * problem.flops,
            forward=problem,
            peers={name: partial(differentiated, set_up) for name, set_up in peers.items()},
        )


def with_backward(cases: Sequence[Case]) -> list[Case]:
    """Those of the cases whose ops have backward kernels."""
    nothing = Filler(torch.device("meta"), torch.float32)
    found = [
        replace(case.with_workloads(Training), name=f"{case.name}+backward")
        for case in cases
        if case.small.build(nothing).backward_kernel
    ]
    if not found:
        raise ValueError(f"{', '.join(dict.fromkeys(case.op for case in cases))} has no backward kernel to time")
    return found
