"""Tuning tiles on the GPU at hand. A sweep times every candidate tile of one kernel."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import torch

import kinetrope
from kinetrope.bench.timing import LEAST_GAIN, Stopwatch, input_sets, race, stopwatch
from kinetrope.bench.verify import check
from kinetrope.bench.workloads.problem import Filler, Workload
from kinetrope.kernels.runtime import tuning_file
from kinetrope.kernels.runtime.launch import launching
from kinetrope.kernels.runtime.targets import Target, target_of
from kinetrope.kernels.runtime.tiles import HopperTile, Tile
from kinetrope.ops._routes import HOPPER, TRITON, Refusal

_DTYPE = torch.bfloat16  # float16 compiles alike, and takes the same tiles


@dataclass(frozen=True)
class Sweep:
    """The tiles to try for one key of the tuning file, the built-in one first, and the workloads that use that key."""

    key: str
    candidates: list[Tile]
    workloads: list[Workload]


@dataclass(frozen=True)
class Outcome:
    key: str
    tile: Tile
    gain: float  # over the built-in tile
    rejected: dict[Tile, str]


def prepare(device: torch.device) -> tuple[Target, Path]:
    """The card to tune for, and its file, whose folder is made."""
    target = target_of(device)
    if target.gpu is None:
        raise ValueError("tune times the kernels, so it needs a GPU")
    path = tuning_file.path_for(target.gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    return target, path


def plan_sweeps(workloads: Iterable[Workload], target: Target, routes: Iterable[str] = (TRITON, HOPPER)) -> list[Sweep]:
    sweeps: dict[str, Sweep] = {}

    def note(workload: Workload, key: str, candidates: list[Tile]) -> Tile:
        sweep = sweeps.setdefault(key, Sweep(key, candidates, []))
        if workload not in sweep.workloads:
            sweep.workloads.append(workload)
        return candidates[0]

    for workload, route in product(workloads, routes):
        if route == HOPPER and not workload.traits.attention:
            continue
        if not target.has_fp8 and getattr(workload, "bits", None) == "fp8":
            continue
        problem = workload.build(Filler(torch.device("meta"), _DTYPE))
        with kinetrope.backend(route), launching(target=target, tiles=partial(note, workload)):
            with suppress(Refusal, ImportError) if route == HOPPER else nullcontext():
                problem.op(*problem.inputs)
    return list(sweeps.values())


def unsaved(sweeps: list[Sweep], target: Target) -> list[Sweep]:
    return [sweep for sweep in sweeps if sweep.key not in tuning_file.saved(str(target.gpu)).tiles]


@contextmanager
def compiling_ahead(device: torch.device) -> Iterator[Callable[[Sweep], object]]:
    """Compiling is most of a sweep. Yields a function that has several processes fill Triton's cache for one."""
    workers = min((os.cpu_count() or 1) // 2, 8) if device.type == "cuda" else 0
    if workers < 2:
        yield lambda sweep: None
        return
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        yield lambda sweep: wait(
            [pool.submit(_launch_once, sweep.key, *job, device) for job in product(sweep.workloads, sweep.candidates)]
        )


def _launch_once(key: str, workload: Workload, tile: Tile, device: torch.device) -> None:
    problem = workload.build(Filler(device, _DTYPE))
    with _using(key, tile):
        problem.op(*problem.inputs)
    del problem
    torch.cuda.empty_cache()


def run_sweep(sweep: Sweep, device: torch.device, advance: Callable[[], None]) -> Outcome:
    """The fastest tile over the sweep's workloads that also verifies on all of them."""
    builtin = sweep.candidates[0]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    gains: dict[Tile, list[float]] = defaultdict(list)
    rejected: dict[Tile, str] = {}
    with torch.no_grad():
        for workload in sweep.workloads:
            first = workload.build(Filler(device, _DTYPE))
            seeds = range(1, input_sets(first.least_bytes, device))
            problems = [first, *(workload.build(Filler(device, _DTYPE, seed)) for seed in seeds)]
            calls = [partial(problem.op, *problem.inputs) for problem in problems]
            reference = _stopwatch_with(sweep.key, builtin, calls, device)
            for tile in sweep.candidates[1:]:
                try:
                    # In pairs, since each graph holds its own outputs.
                    candidate = _stopwatch_with(sweep.key, tile, calls, device)
                    timings = race({"built-in": reference, "candidate": candidate})
                    gains[tile].append(timings["built-in"].median_us / timings["candidate"].median_us)
                except Exception as error:  # most often, it needs more shared memory or registers than there are
                    rejected[tile] = type(error).__name__
                advance()

        means = {tile: geometric_mean(found) for tile, found in gains.items() if tile not in rejected}
        for tile in sorted((tile for tile in means if means[tile] >= LEAST_GAIN), key=means.__getitem__, reverse=True):
            with _using(sweep.key, tile):
                if all(check(each.build(Filler(device, _DTYPE))).passed for each in sweep.workloads):
                    return Outcome(sweep.key, tile, means[tile], rejected)
            rejected[tile] = "wrong result"
    return Outcome(sweep.key, builtin, 1.0, rejected)


def save(outcome: Outcome, target: Target) -> None:
    tuning_file.save(str(target.gpu), tuning_file.Tuning({outcome.key: outcome.tile._asdict()}, {}))


def _stopwatch_with(key: str, tile: Tile, calls: list[partial], device: torch.device) -> Stopwatch:
    with _using(key, tile):
        return stopwatch(calls, device)


@contextmanager
def _using(key: str, tile: Tile) -> Iterator[None]:
    with kinetrope.backend(HOPPER if isinstance(tile, HopperTile) else TRITON):
        with launching(tiles=lambda asked, candidates: tile if asked == key and tile in candidates else None):
            yield
