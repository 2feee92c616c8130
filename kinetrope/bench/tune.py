"""`kinetrope tune`: finding the fastest routes and tiles on the GPU at hand, and saving those that verify.

A *contest* times each route that serves a kind of call. A route may never have run on this card, and can hang or crash,
so all that a contest does on the GPU runs in workers. A *sweep* times every tile that one kernel offers.
"""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from math import inf
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import kinetrope
from kinetrope.bench.isolation import Crew, JobHung, JobLost, JobOutOfMemory, Worker
from kinetrope.bench.problem import Training
from kinetrope.bench.timing import LEAST_GAIN, race, rotating_calls, stopwatch
from kinetrope.runtime import HOPPER, TRITON, targeting, tuning_file, watching
from kinetrope.runtime.targets import TARGETS, Target, UnsupportedError, target_of
from kinetrope.runtime.tiles import Tile, TileChoice
from kinetrope.runtime.tuning_file import Ranking, Tuning
from kinetrope.verify.builder import INFOS
from kinetrope.verify.check import check
from kinetrope.verify.hard import USUAL
from kinetrope.verify.problem import Filler, Workload
from kinetrope.verify.survey import serves, survey

DTYPE = torch.bfloat16  # float16 runs as fast, and shares its rankings and tiles
_HUNG_SECONDS = 120  # a job compiles a few kernels at most
_OUT_OF_TIME = "time ran out"
_CORNERS = "past-a-tile", "lse", "first-frame", "beside-stale-slots"  # a few hard inputs, since each is compiled
_MOST_CHECKED_FLOPS = 1e12  # a GeForce takes a second for as many in float64


@dataclass
class Contest:
    """The routes that serve the calls of one key, with the default first."""

    key: str
    routes: list[str]
    training: bool
    workloads: list[Workload] = field(default_factory=list)
    absent: dict[str, str] = field(default_factory=dict)  # the op's other routes, and why
    rejected: dict[str, str] = field(default_factory=dict)
    speeds: dict[str, float] = field(default_factory=dict)  # over the first route that is not rejected
    unmeasured: str | None = None  # why, if it is so through no fault of a route's. Then nothing is saved.

    @property
    def ranking(self) -> Ranking:
        merits = {route: speed * (LEAST_GAIN if route == self.routes[0] else 1) for route, speed in self.speeds.items()}
        return Ranking(tuple(sorted(merits, key=merits.__getitem__, reverse=True)), self.rejected)


def rank_routes(
    workloads: Iterable[Workload],
    device: torch.device,
    gpu: str,
    force: bool = False,
    report: Callable[[str], None] = lambda doing: None,
    deadline: float = inf,
) -> list[Contest]:
    """Hold the contests that this card's file lacks, or with `force` all, and save each as it ends.

    `deadline` is on the clock of `time.monotonic`.
    """
    if not (ranked := list(filter(_is_ranked, workloads))):
        return []
    with Crew(device) as crew:
        first = crew.workers[0]
        try:
            contests = first.run(find_contests, ranked, device, seconds=_HUNG_SECONDS)
        except JobLost as lost:
            raise OSError(f"cannot set up the cases on {device}: {lost}") from None
        contests = [contest for contest in contests if force or not _is_saved(contest, gpu)]
        hung: dict[str, str] = {}

        def attempt(contest: Contest, route: str, worker: Worker, job: Callable[..., float | None]) -> float | None:
            seconds = min(deadline - time.monotonic(), _HUNG_SECONDS)
            if seconds <= 0:
                contest.unmeasured = _OUT_OF_TIME
            if route in hung:  # each further try would take as long
                contest.rejected = {route: hung[route]} | contest.rejected
            if contest.unmeasured or route in contest.rejected:
                return None
            report(f"{contest.key} on {route}")
            try:
                return worker.run(job, contest, route, device, seconds=seconds)
            except JobOutOfMemory:
                contest.unmeasured = "it does not fit in the GPU's free memory"
            except JobLost as lost:
                if isinstance(lost, JobHung) and seconds < _HUNG_SECONDS:
                    contest.unmeasured = _OUT_OF_TIME
                    return None
                contest.rejected = contest.rejected | {route: str(lost)}
                if isinstance(lost, JobHung):
                    hung[route] = f"{lost}, for {contest.key}"
            return None

        crew.work(partial(attempt, each, route, job=verify_route) for each in contests for route in each.routes)
        for contest in contests:  # one at a time, on a GPU that is otherwise idle
            for route in contest.routes:
                if (speed := attempt(contest, route, first, time_route)) is not None:
                    contest.speeds[route] = speed
            if contest.unmeasured is None:
                tuning_file.save(gpu, Tuning({}, {contest.key: contest.ranking}))
    return contests


def _is_ranked(workload: Workload) -> bool:
    with targeting(TARGETS["sm_90"]), kinetrope.backend("auto"):
        return survey(workload.build(Filler(torch.device("meta"), DTYPE)))[0].key is not None


def _is_saved(contest: Contest, gpu: str) -> bool:
    ranking = tuning_file.saved(gpu).routes.get(contest.key)
    return ranking is not None and set(contest.routes) <= {*ranking.fastest_first, *ranking.rejected}


def find_contests(workloads: list[Workload], device: torch.device) -> list[Contest]:
    contests: dict[str, Contest] = {}
    for workload in _in_turn_on(device, workloads):
        with suppress(torch.OutOfMemoryError, UnsupportedError), kinetrope.backend("auto"):
            problem = workload.build(Filler(device, DTYPE))
            modes = (False, True)[: 1 + problem.backward_kernel]
            calls = [survey(problem, gradients=training)[0] for training in modes]
            # Training has a key of its own only where the routes differ in their backward.
            for training, call in zip((False, True), calls[: len({call.key for call in calls})], strict=False):
                assert call.key is not None
                routes = sorted(call.gpu_routes, key=lambda route: route != call.default)
                if len(routes) > 1:
                    contest = contests.setdefault(call.key, Contest(call.key, routes, training))
                    contest.routes = [route for route in contest.routes if route in routes]
                    contest.absent |= {route: why for route, why in call.obstacles.items() if why}
                    contest.workloads.append(workload)
    return list(contests.values())


def verify_route(contest: Contest, route: str, device: torch.device) -> None:
    """On the shapes that are timed, as far as float64 is quick, and on corner cases, which the default has met."""
    meta = Filler(torch.device("meta"), DTYPE)
    smallest, *others = sorted(contest.workloads, key=lambda workload: workload.build(meta).flops)
    quick = [workload for workload in others if workload.build(meta).flops <= _MOST_CHECKED_FLOPS]
    is_new = route != contest.routes[0] and not contest.training
    corners = [name for name in _CORNERS if is_new and name in INFOS[smallest.op].variations]
    for workload, name in _in_turn_on(device, [*product([smallest, *quick], [USUAL]), *product([smallest], corners)]):
        problem = workload.build(Filler(device, DTYPE, input=name))
        if name == USUAL or serves(route, problem):
            with kinetrope.backend(route), torch.no_grad():
                accuracy = check(problem, contest.training).accuracy
            if not accuracy.passed:
                raise ArithmeticError(f"a wrong result at {problem.workload.shape}, on the input {name!r}: {accuracy}")


def time_route(contest: Contest, route: str, device: torch.device) -> float:
    """Its speed over that of the first route in `speeds`, as a geometric mean of the workloads. That one is timed alone
    first, so that a fault of its own is not laid at another's door."""
    # Decoding's calls are short and often eager, so the host may set their pace.
    host = any(part.endswith("few") for part in contest.key.split("/"))
    gains, pair = [], (next(iter(contest.speeds), route), route)
    for workload in _in_turn_on(device, contest.workloads):
        timed = Training(workload) if contest.training else workload
        with torch.no_grad(), kinetrope.backend(pair[0]):
            calls = rotating_calls(timed, Filler(device, DTYPE))
            timings = race({name: stopwatch(list(map(kinetrope.backend(name), calls)), device) for name in pair})
        reference, measured = (max(timings[name].median_us, host * (timings[name].host_us or 0)) for name in pair)
        gains.append(reference / measured)
    return geometric_mean(gains)


def _in_turn_on(device: torch.device, workloads: list[Any]) -> Iterator[Any]:
    """Graphs and events are the current device's, and other workers need the memory that each workload leaves."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for workload in workloads:
        yield workload
        torch.cuda.empty_cache()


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
            tuning_file.save(gpu, Tuning({sweep.key: sweep.winner._asdict()}, {}))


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
        for workload in _in_turn_on(device, sweep.workloads):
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
