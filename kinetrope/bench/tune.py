"""Tuning on the GPU at hand. A sweep times every candidate tile of one kernel, or every route of one attention."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import kinetrope
from kinetrope._files import to_json, write_atomically
from kinetrope.bench.timing import Stopwatch, input_sets, race, stopwatch
from kinetrope.bench.verify import check
from kinetrope.bench.workloads.problem import Filler, Workload
from kinetrope.kernels.runtime import tuning
from kinetrope.kernels.runtime.launch import Plan, launching
from kinetrope.kernels.runtime.targets import Target, target_of
from kinetrope.kernels.runtime.tiles import RouteChoice, Tile
from kinetrope.ops._routes import Route, tuned_library

_DTYPE = torch.bfloat16  # float16 compiles alike, and takes the same tiles
LEAST_GAIN = 1.02  # below it, a winner may be noise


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
    path = tuning.path_for(target.gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    return target, path


def plan_sweeps(workloads: Iterable[Workload], target: Target) -> list[Sweep]:
    sweeps: dict[str, Sweep] = {}

    def note(workload: Workload, key: str, candidates: list[Tile]) -> Tile:
        sweep = sweeps.setdefault(key, Sweep(key, candidates, []))
        if workload not in sweep.workloads:
            sweep.workloads.append(workload)
        return candidates[0]

    def note_routes(op: Any, call: Any, route: Route, plan: Plan) -> Plan:
        tuned_library(op.routes, call, target)
        return plan

    for workload in workloads:
        if not target.has_fp8 and getattr(workload, "bits", None) == "fp8":
            continue
        problem = workload.build(Filler(torch.device("meta"), _DTYPE))
        with kinetrope.backend("triton"), launching(target=target, tiles=partial(note, workload), observer=note_routes):
            problem.op(*problem.inputs)
    # Routes come last, so that a library has to beat our best tile.
    return sorted(sweeps.values(), key=lambda sweep: isinstance(sweep.candidates[0], RouteChoice))


def unsaved(sweeps: list[Sweep], target: Target) -> list[Sweep]:
    saved = tuning.saved_tiles(tuning.path_for(str(target.gpu)), str(target.gpu))
    return [sweep for sweep in sweeps if sweep.key not in saved]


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
                if _verifies(tile, sweep.workloads, device):
                    return Outcome(sweep.key, tile, means[tile], rejected)
            rejected[tile] = "wrong result"
    return Outcome(sweep.key, builtin, 1.0, rejected)


def _verifies(tile: Tile, workloads: list[Workload], device: torch.device) -> bool:
    if isinstance(tile, RouteChoice):  # another library's kernel, which meets our corner cases here first
        workloads = [each for workload in workloads for each in (workload, *workload.corner_cases())]
        return all(check(workload.build(Filler(device, _DTYPE))).accuracy.passed for workload in workloads)
    return all(check(workload.build(Filler(device, _DTYPE))).passed for workload in workloads)


def save(outcome: Outcome, target: Target) -> None:
    """Add a winner to the card's tuning file, keeping its other tiles."""
    gpu = str(target.gpu)
    path = tuning.path_for(gpu)
    tuning.saved_tiles.cache_clear()
    content = tuning.file_content(gpu, {**tuning.saved_tiles(path, gpu), outcome.key: outcome.tile._asdict()})
    write_atomically(path, to_json(content).encode())
    tuning.saved_tiles.cache_clear()


def _stopwatch_with(key: str, tile: Tile, calls: list[partial], device: torch.device) -> Stopwatch:
    with _using(key, tile):
        return stopwatch(calls, device)


@contextmanager
def _using(key: str, tile: Tile) -> Iterator[None]:
    with kinetrope.backend("auto" if isinstance(tile, RouteChoice) else "triton"):
        with launching(tiles=lambda asked, candidates: tile if asked == key and tile in candidates else None):
            yield
