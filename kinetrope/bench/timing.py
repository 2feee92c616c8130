"""Timing several implementations of one call against each other.

A lap times one, and a round is a lap of each. Rounds interleave them, so that a drifting clock speed or a busy
neighbour hits all alike.
"""

import statistics
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import torch

from kinetrope.bench.results import Ceilings, Timing
from kinetrope.pipelines.capture import Capturer
from kinetrope.verify.problem import Filler, Workload

Timed = Callable[[], object]  # a function with its arguments

LEAST_GAIN = 1.02  # below it, a winner may be noise

_MOST_INPUT_SETS = 512
_LONG_SECONDS = 0.01  # beside such a call, starting a graph and reading a clock take no time worth hiding
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS_EACH = 5, 31, 0.1


class Stopwatch(ABC):
    """Times one implementation, given as the same call on each set of inputs."""

    host_us: float | None = None
    peak_bytes: int | None = None

    @abstractmethod
    def lap(self) -> float:
        """Microseconds for one call, measured afresh."""


class WallClock(Stopwatch):
    def __init__(self, calls: Sequence[Timed]) -> None:
        self._calls, self._count = calls, len(calls)
        self.lap()
        self._count = max(1, int(2000 / self.lap()))  # laps of 2 ms rise above the clock's own noise

    def lap(self) -> float:
        start = time.perf_counter()
        for call in islice(cycle(self._calls), self._count):
            call()
        return (time.perf_counter() - start) / self._count * 1e6


class WaitingClock(WallClock):
    """Host and device time together, for GPU work that a graph cannot hold."""

    def __init__(self, calls: Sequence[Timed]) -> None:
        def waited(call: Timed) -> None:
            call()
            torch.cuda.synchronize()

        super().__init__([partial(waited, call) for call in calls])


class SingleRun(Stopwatch):
    """For a call that takes many seconds: it runs once, here, and every lap gives that time."""

    def __init__(self, call: Callable[[], Any], device: torch.device) -> None:
        wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        wait()
        start = time.perf_counter()
        self.result = call()
        wait()
        self._microseconds = (time.perf_counter() - start) * 1e6

    def lap(self) -> float:
        return self._microseconds


class GraphClock(Stopwatch):
    """Device time from replays of a CUDA graph, which has no gaps for the host."""

    def __init__(self, calls: Sequence[Timed]) -> None:
        self._calls = calls  # the graph holds only the addresses of their tensors
        for call in calls:
            call()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        start = time.perf_counter()
        calls[0]()
        self.host_us = (time.perf_counter() - start) * 1e6
        torch.cuda.synchronize()
        self._is_long = time.perf_counter() - start > _LONG_SECONDS
        self.peak_bytes = torch.cuda.max_memory_allocated() - before
        if not self._is_long:
            self.host_us = statistics.median(self._enqueue(calls[0]) for _ in range(9))

        self._count = len(calls) if self._is_long else max(len(calls), 4)
        # Each output lives until its inputs come round again, so that writes rotate too.
        outputs: deque[object] = deque(maxlen=len(calls))
        rotation = (call() for call in islice(cycle(calls), self._count))
        self._replay, _ = Capturer().capture(lambda: outputs.extend(rotation))

    def lap(self) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if not self._is_long:
            self._replay()  # keeps the GPU busy while the host queues the timed one
        start.record()
        self._replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / self._count * 1e3

    @staticmethod
    def _enqueue(call: Timed) -> float:
        torch.cuda.synchronize()  # or a full queue would make the host wait for the device
        start = time.perf_counter()
        for _ in range(4):
            call()
        return (time.perf_counter() - start) / 4 * 1e6


def stopwatch(calls: Sequence[Timed], device: torch.device, capturable: bool = True) -> Stopwatch:
    if device.type != "cuda":
        return WallClock(calls)
    return GraphClock(calls) if capturable else WaitingClock(calls)


def input_sets(least_bytes: int, device: torch.device) -> int:
    """How many sets of inputs to rotate through, so that none is still in the GPU's L2 when its turn comes."""
    if device.type != "cuda":
        return 1
    return min(1 + 2 * torch.cuda.get_device_properties(device).L2_cache_size // max(least_bytes, 1), _MOST_INPUT_SETS)


def rotating_calls(workload: Workload, fill: Filler) -> list[Timed]:
    """Its op on each of that many sets of inputs."""
    first = workload.build(fill)
    others = [workload.build(replace(fill, seed=seed)) for seed in range(1, input_sets(first.least_bytes, fill.device))]
    return [partial(problem.op, *problem.inputs) for problem in (first, *others)]


def race(stopwatches: dict[str, Stopwatch], least_rounds: int = _LEAST_ROUNDS) -> dict[str, Timing]:
    laps: dict[str, list[float]] = {name: [] for name in stopwatches}
    deadline = time.perf_counter() + _SECONDS_EACH * len(stopwatches)
    for rounds in range(1, _MOST_ROUNDS + 1):
        for name, watch in stopwatches.items():
            laps[name].append(watch.lap())
        if rounds >= least_rounds and time.perf_counter() > deadline:
            break
    timings = {}
    for name, watch in stopwatches.items():
        low, median, high = statistics.quantiles(laps[name], n=4, method="inclusive")
        timings[name] = Timing(median, low, high, watch.host_us, watch.peak_bytes)
    return timings


@cache
def ceilings(device: torch.device, dtype: torch.dtype) -> Ceilings:
    copied, side = (2**28, 8192) if device.type == "cuda" else (2**25, 1024 if dtype is torch.float32 else 512)
    # Random, since a GPU multiplies zeros faster than real data.
    source = torch.empty(copied, dtype=torch.float16, device=device).uniform_()
    destination = torch.empty_like(source)
    a, b = torch.randn(2, side, side, device=device)
    # A CPU without 16-bit products does them far faster by widening first, as its attention kernel does.
    kinds = {dtype} if device.type == "cuda" else {dtype, torch.float32}
    calls: dict[str, Timed] = {str(kind): partial(torch.mm, a.to(kind), b.to(kind)) for kind in kinds}
    calls["copy"] = lambda: destination.copy_(source)
    timings = race({name: stopwatch([call], device) for name, call in calls.items()})
    product_us = min(timings[str(kind)].median_us for kind in kinds)
    return Ceilings(2 * source.nbytes / timings["copy"].median_us / 1e3, 2 * side**3 / product_us / 1e6)
