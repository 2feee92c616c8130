"""Tuning tiles on the GPU at hand. A sweep times every tile that one kernel offers."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import torch

import kinetrope
from kinetrope.bench.timing import LEAST_GAIN, race, rotating_calls, stopwatch
from kinetrope.runtime import HOPPER, TRITON, Target, UnsupportedError, target_of, targeting, tuning_file, watching
from kinetrope.runtime.tiles import Tile, TileChoice
from kinetrope.verify.check import check
from kinetrope.verify.problem import Filler, Workload
from kinetrope.verify.survey import serves

_DTYPE = torch.bfloat16  # float16 compiles alike, and takes the same tiles


@dataclass(frozen=True)
class Sweep:
    """The tiles to try for one key of the tuning file, the built-in one first, and the workloads that use that key."""

    key: str
    route: str
    tiles: list[Tile]
    workloads: list[Workload]


@dataclass(frozen=True)
class SweepResult:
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
    for workload, route in product(workloads, routes):
        for key, tiles in _choices(workload, target, route):
            sweep = sweeps.setdefault(key, Sweep(key, route, tiles, []))
            if workload not in sweep.workloads:
                sweep.workloads.append(workload)
    return list(sweeps.values())


def _choices(workload: Workload, target: Target, route: str) -> list[TileChoice]:
    problem, choices = workload.build(Filler(torch.device("meta"), _DTYPE)), []

    def note(choice: TileChoice, tile: Tile) -> Tile:
        choices.append(choice)
        return choice.tiles[0]

    with targeting(target), suppress(UnsupportedError):
        if serves(route, problem):
            with kinetrope.backend(route), watching(TileChoice, note):
                problem.op(*problem.inputs)
            return choices
    return []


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
            [pool.submit(_launch_once, sweep, *job, device) for job in product(sweep.workloads, sweep.tiles)]
        )


def _launch_once(sweep: Sweep, workload: Workload, tile: Tile, device: torch.device) -> None:
    problem = workload.build(Filler(device, _DTYPE))
    with _using(sweep, tile):
        problem.op(*problem.inputs)
    del problem
    torch.cuda.empty_cache()


def run_sweep(sweep: Sweep, device: torch.device, advance: Callable[[], None]) -> SweepResult:
    """The fastest tile over the sweep's workloads that also verifies on all of them."""
    builtin = sweep.tiles[0]
    if device.type == "cuda":
        torch.cuda.set_device(device)
    gains: dict[Tile, list[float]] = defaultdict(list)
    rejected: dict[Tile, str] = {}
    with torch.no_grad():
        for workload in sweep.workloads:
            calls = rotating_calls(workload, Filler(device, _DTYPE))
            with _using(sweep, builtin):
                reference = stopwatch(calls, device)
            for tile in sweep.tiles[1:]:
                try:
                    # In pairs, since each graph holds its own outputs.
                    with _using(sweep, tile):
                        other = stopwatch(calls, device)
                    timings = race({"built-in": reference, "other": other})
                    gains[tile].append(timings["built-in"].median_us / timings["other"].median_us)
                except Exception as error:  # most often, it needs more shared memory or registers than there are
                    rejected[tile] = type(error).__name__
                advance()

        means = {tile: geometric_mean(found) for tile, found in gains.items() if tile not in rejected}
        for tile in sorted((tile for tile in means if means[tile] >= LEAST_GAIN), key=means.__getitem__, reverse=True):
            with _using(sweep, tile):
                if all(check(each.build(Filler(device, _DTYPE))).passed for each in sweep.workloads):
                    return SweepResult(sweep.key, tile, means[tile], rejected)
            rejected[tile] = "wrong result"
    return SweepResult(sweep.key, builtin, 1.0, rejected)


def save(outcome: SweepResult, target: Target) -> None:
    tuning_file.save(str(target.gpu), tuning_file.Tuning({outcome.key: outcome.tile._asdict()}, {}))


@contextmanager
def _using(sweep: Sweep, tile: Tile) -> Iterator[None]:
    def choose(choice: TileChoice, usual: Tile) -> Tile:
        return tile if choice.key == sweep.key and tile in choice.tiles else usual

    with kinetrope.backend(sweep.route), watching(TileChoice, choose):
        yield
