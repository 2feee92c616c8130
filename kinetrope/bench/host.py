"""The host time of an eager call, with the driver's launch stubbed out. It needs no GPU."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

import kinetrope
from kinetrope.runtime import TARGETS, offline, targeting, watching
from kinetrope.runtime.launch import CompiledRunner, Launch
from kinetrope.verify.problem import Filler, Workload

_META = torch.device("meta")
_CALLS, _ROUNDS = 200, 25


@contextmanager
def stubbed_launches() -> Iterator[list[Any]]:
    """Take meta tensors down the path of an H100's. Yields the latest arguments that reached the driver."""
    target = TARGETS["sm_90"]
    with (
        kinetrope.backend("triton"),
        targeting(target),
        watching(Launch, lambda launch, run: CompiledRunner(launch, _META)),
        offline.harness.absent_gpu(target) as latest,
    ):
        yield latest


def host_microseconds(workload: Workload, dtype: torch.dtype) -> float:
    """The median over rounds of calls at the workload's shape."""
    problem = workload.build(Filler(_META, dtype))
    rounds = []
    with stubbed_launches(), torch.no_grad():
        problem.op(*problem.inputs)
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            for _ in range(_CALLS):
                problem.op(*problem.inputs)
            rounds.append((time.perf_counter() - start) / _CALLS * 1e6)
    return statistics.median(rounds)
