"""The host time of an eager call, with the driver's launch stubbed out. It needs no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

import kinetrope
from kinetrope.bench.timing import race, stopwatch
from kinetrope.runtime import TARGETS, offline, targeting, watching
from kinetrope.runtime.launch import CompiledRunner, Launch
from kinetrope.verify.problem import Filler, Workload

_META = torch.device("meta")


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
    with stubbed_launches(), torch.no_grad():
        watch = stopwatch([partial(problem.op, *problem.inputs)], _META)
        return race({"host": watch}, least_rounds=25)["host"].median_us
