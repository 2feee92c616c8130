"""Checking a case's kernels against float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

import kinetrope
from kinetrope.bench.accuracy import Accuracy, compare, worst
from kinetrope.bench.workloads.problem import Filler, Problem, Workload
from kinetrope.kernels.launch import launching
from kinetrope.kernels.targets import TARGETS
from kinetrope.kernels.watch import poisoning, recording


@dataclass(frozen=True)
class Check:
    direction: str  # "forward" or "backward"
    accuracy: Accuracy  # of the output or gradient that came closest to its limit
    kernels: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.accuracy.passed and bool(self.kernels)


def verify(workload: Workload, dtype: torch.dtype, device: torch.device) -> list[Check]:
    """Run a workload's kernels, and its backward ones if any. Interpreted, they take an H100's tiles."""
    problem = workload.build(Filler(device, dtype))
    with kinetrope.backend("triton"), launching(target=TARGETS["sm_90"] if device.type == "cpu" else None):
        return [check(problem, backward) for backward in (False, True)[: 1 + problem.backward_kernel]]


def check(problem: Problem, backward: bool = False) -> Check:
    """Judge a problem on the current backend."""
    with _without_tf32(), poisoning(), recording() as launches:
        op = problem.checked or problem.op
        accuracies = compare(op, problem.formula, problem.inputs, backward=backward, exact=problem.exact)
    kernels = tuple(dict.fromkeys(launch.name for launch in launches))
    return Check("backward" if backward else "forward", worst(accuracies), kernels)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Or the plain formula would earn float32 kernels a thousand times the room."""
    matmul = torch.backends.cuda.matmul
    previous, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = previous
