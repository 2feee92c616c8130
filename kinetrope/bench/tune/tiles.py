"""Tuning tiles on the GPU at hand. A sweep times every tile that one kernel offers."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import torch

import kinetrope
from kinetrope.bench.timing import LEAST_GAIN, race, rotating_calls, stopwatch
from kinetrope.bench.tune.routes import DTYPE, in_turn_on
from kinetrope.runtime import HOPPER, TRITON, Target, UnsupportedError, target_of, targeting, tuning_file, watching
from kinetrope.runtime.tiles import Tile, TileChoice
from kinetrope.verify.check import check
from kinetrope.verify.problem import Filler, Workload
from kinetrope.verify.survey import serves


@dataclass
class Sweep:
    """The tiles to try for one key of the tuning file, the built-in one first, and the workloads that use that key."""

    key: str
    route: str
    tiles: list[Tile]
    workloads: list[Workload]
    winner: Tile
    gain: float = 1.0  # the winner's, over the built-in tile
    rejected: set[Tile] = field(default_factory=set)  # those that could not run, or gave a wrong result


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
            sweep = sweeps.setdefault(key, Sweep(key, route, tiles, [], tiles[0]))
            if workload not in sweep.workloads:
                sweep.workloads.append(workload)
    return list(sweeps.values())


def _choices(workload: Workload, target: Target, route: str) -> list[TileChoice]:
    problem, choices = workload.build(Filler(torch.device("meta"), DTYPE)), []

    def note(choice: TileChoice, tile: Tile) -> Tile:
        choices.append(choice)
        return choice.tiles[0]

    with targeting(target), suppress(UnsupportedError):
        if serves(route, problem):
            with kinetrope.backend(route), watching(TileChoice, note):
                problem.op(*problem.inputs)
            return choices
    return []


def sweeps_to_run(workloads: Iterable[Workload], target: Target, force: bool) -> list[Sweep]:
    """Those that the card's file lacks, or with `force` all."""
    saved = tuning_file.saved(str(target.gpu))
    # Sweeps run in this process, which a kernel that has failed before might hang.
    has_failed = any(HOPPER in ranking.rejected for ranking in saved.routes.values())
    sweeps = plan_sweeps(workloads, target, [TRITON] if has_failed else [TRITON, HOPPER])
    return [sweep for sweep in sweeps if force or sweep.key not in saved.tiles]


def run_sweeps(sweeps: list[Sweep], device: torch.device, gpu: str, advance: Callable[[str], None]) -> None:
    """Saves each winner as it is found. `advance` is given the sweep's key after each timing."""
    workers = min((os.cpu_count() or 1) // 2, 8) if device.type == "cuda" else 0
    with ProcessPoolExecutor(max(workers, 1), get_context("spawn")) as pool:
        for sweep in sweeps:
            if workers > 1:  # compiling is most of a sweep, so they fill Triton's cache first
                wait([pool.submit(_launch_once, sweep, *job, device) for job in product(sweep.workloads, sweep.tiles)])
            _run_sweep(sweep, device, advance)
            tuning_file.save(gpu, tuning_file.Tuning({sweep.key: sweep.winner._asdict()}, {}))


def _launch_once(sweep: Sweep, workload: Workload, tile: Tile, device: torch.device) -> None:
    problem = workload.build(Filler(device, DTYPE))
    with _using(sweep, tile):
        problem.op(*problem.inputs)
    del problem
    torch.cuda.empty_cache()


def _run_sweep(sweep: Sweep, device: torch.device, advance: Callable[[str], None]) -> None:
    """The winner is the fastest tile over the sweep's workloads that also verifies on all of them."""
    builtin, rejected = sweep.tiles[0], sweep.rejected
    gains: dict[Tile, list[float]] = defaultdict(list)
    with torch.no_grad():
        for workload in in_turn_on(device, sweep.workloads):
            calls = rotating_calls(workload, Filler(device, DTYPE))
            with _using(sweep, builtin):
                reference = stopwatch(calls, device)
            for tile in sweep.tiles[1:]:
                try:
                    # In pairs, since each graph holds its own outputs.
                    with _using(sweep, tile):
                        other = stopwatch(calls, device)
                    timings = race({"built-in": reference, "other": other})
                    gains[tile].append(timings["built-in"].median_us / timings["other"].median_us)
                except Exception:  # most often, it needs more shared memory or registers than there are
                    rejected.add(tile)
                advance(sweep.key)

        means = {tile: geometric_mean(found) for tile, found in gains.items() if tile not in rejected}
        for tile in sorted((tile for tile in means if means[tile] >= LEAST_GAIN), key=means.__getitem__, reverse=True):
            with _using(sweep, tile):
                if all(check(each.build(Filler(device, DTYPE))).passed for each in sweep.workloads):
                    sweep.winner, sweep.gain = tile, means[tile]
                    return
            rejected.add(tile)


@contextmanager
def _using(sweep: Sweep, tile: Tile) -> Iterator[None]:
    def choose(choice: TileChoice, usual: Tile) -> Tile:
        return tile if choice.key == sweep.key and tile in choice.tiles else usual

    with kinetrope.backend(sweep.route), watching(TileChoice, choose):
        yield
