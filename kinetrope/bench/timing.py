"""Timing several implementations of one call against each other.

A lap times one, and a round is a lap of each. Rounds interleave them, so that a drifting clock speed or a busy
neighbour hits all alike.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import cycle, islice
from typing import Any

import torch

import kinetrope
from kinetrope.bench.results import Ceilings, Timing
from kinetrope.pipelines.graphs import Capturer
from kinetrope.runtime import TARGETS, offline, targeting, watching
from kinetrope.runtime.launch import CompiledRunner, Launch
from kinetrope.verify.problem import Filler, Workload

Timed = Callable[[], object]  # a function with its arguments

LEAST_GAIN = 1.02  # below it, a winner may be noise

_META = torch.device("meta")
_MOST_INPUT_SETS = 512
_LONG_SECONDS = 0.01  # beside such a call, starting a graph and reading a clock take no time worth hiding
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS_EACH = 5, 31, 0.1


@dataclass
class Stopwatch:
    lap: Callable[[], float]  # microseconds for one call, measured afresh
    host_us: float | None = None
    peak_bytes: int | None = None
    captured: Sequence[Timed] = ()  # kept alive, since a graph holds only the addresses of their tensors


def stopwatch(calls: Sequence[Timed], device: torch.device, capturable: bool = True) -> Stopwatch:
    """For the same call on each set of inputs. GPU work that a graph cannot hold is timed with the host's."""
    if device.type == "cuda":
        if capturable:
            return _graph_clock(calls)
        calls = [partial(_waited_for, call) for call in calls]
    _wall_microseconds(calls, len(calls))  # to warm up
    count = max(1, int(2000 / _wall_microseconds(calls, len(calls))))  # laps of 2 ms rise above the clock's own noise
    return Stopwatch(partial(_wall_microseconds, calls, count))


def single_run(call: Timed, device: torch.device) -> tuple[Any, Stopwatch]:
    """For a call that takes many seconds: it runs once, here, and every lap gives that time. Returns its result too."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    result = call()
    wait()
    microseconds = (time.perf_counter() - start) * 1e6
    return result, Stopwatch(lambda: microseconds)


def _wall_microseconds(calls: Sequence[Timed], count: int) -> float:
    """The mean of that many calls, taken in turn."""
    start = time.perf_counter()
    for call in islice(cycle(calls), count):
        call()
    return (time.perf_counter() - start) / count * 1e6


def _waited_for(call: Timed) -> None:
    call()
    torch.cuda.synchronize()


def _graph_clock(calls: Sequence[Timed]) -> Stopwatch:
    """Device time from replays of a CUDA graph, which has no gaps for the host."""

    def enqueue(count: int) -> float:
        torch.cuda.synchronize()  # or a full queue would make the host wait for the device
        return _wall_microseconds(calls[:1], count)

    for call in calls:
        call()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, began = torch.cuda.memory_allocated(), time.perf_counter()
    host_us = enqueue(1)
    torch.cuda.synchronize()
    is_long = time.perf_counter() - began > _LONG_SECONDS
    peak_bytes = torch.cuda.max_memory_allocated() - before
    if not is_long:
        host_us = statistics.median(enqueue(4) for _ in range(9))

    count = len(calls) if is_long else max(len(calls), 4)
    # Each output lives until its inputs come round again, so that writes rotate too.
    outputs: deque[object] = deque(maxlen=len(calls))
    rotation = (call() for call in islice(cycle(calls), count))
    replay, _ = Capturer().capture(lambda: outputs.extend(rotation))

    def lap() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if not is_long:
            replay()  # keeps the GPU busy while the host queues the timed one
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / count * 1e3

    return Stopwatch(lap, host_us, peak_bytes, calls)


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
    """The median host time of an eager call, with the driver's launch stubbed out. It needs no GPU."""
    problem = workload.build(Filler(_META, dtype))
    with stubbed_launches(), torch.no_grad():
        watch = stopwatch([partial(problem.op, *problem.inputs)], _META)
        return race({"host": watch}, least_rounds=25)["host"].median_us
