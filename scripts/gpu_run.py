"""`make gpu`: `tune --routes`, the GPU tests, `verify` and `bench` in one short run, from a plain checkout.

The routes are chosen first, in at most a third of the time, since `bench` times what `auto` takes. Most of the rest
is compiling, so several processes fill the compilers' caches, and verify, beside the tests. They get half of it. Then
timing has the GPU to itself, and they take what is left. Each result is saved as it comes, the most telling first.
"""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated

import torch
import typer

from kinetrope._checks import choose_device
from kinetrope._files import check_writable, write_atomically
from kinetrope.bench import results as stored
from kinetrope.bench.isolation import Crew, JobLost, Worker
from kinetrope.bench.measure import blank_result, measure, warm
from kinetrope.bench.peers import choose_peers
from kinetrope.bench.plot import plot
from kinetrope.bench.tune import prepare, rank_routes
from kinetrope.cli import options, run
from kinetrope.cli.kernels.bench_report import print_results
from kinetrope.cli.kernels.tune import print_contests
from kinetrope.cli.kernels.verify import print_rows
from kinetrope.verify.cases import CASES, Case
from kinetrope.verify.check import Row, blank_row, dtype_name, kernel_routes, report_json, verify_case
from kinetrope.verify.machine import Machine, describe
from scripts import gpu_journal

STEPS = {"routes": "tuning.json", "tests": "tests.jsonl", "verify": "verify.json", "bench": "bench.json"}

_ROOT = Path(__file__).resolve().parents[1]
_TESTS_BYTES = 12 * 2**30  # of the GPU's memory
_HUNG_SECONDS = 200
# The cases that tell most about a card, in order. The others follow them.
_TELLING = (
    *(f"ring_attention:{name}" for name in ("self-forcing", "dreamzero", "waypoint/720p")),
    *(
        "attention:flux",
        "attention:wan",
        "varlen_attention:navit/*",
        "*adaln:h3",
        "rope:h3",
        "*adaln:dreamzero",
        "rope:dreamzero",
    ),
    *("step:waypoint/720p", "chunk:*", "block:dreamzero", "step:waypoint/720p-*8", "encode:*", "pass:*"),
    *("*attention:*", "quantized_linear:*", "block:*"),
)
# Compiling every model would take longer than the whole run. These matter most beside it.
_COMPILED_MODELS = ("step:waypoint/720p", "block:dreamzero")

Job = Callable[[Worker], None]


@dataclass
class Run:
    out: Path
    device: torch.device
    machine: Machine
    peers: list[str]  # those that were asked for
    models: bool
    deadline: float
    rows: list[Row] = field(default_factory=list)
    unfinished: bool = False
    routes_left: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        self.unfinished |= left <= 0
        return max(left, 0)

    def peers_of(self, case: Case) -> list[str]:
        compiles = self.machine.gpu and (not self.models or case.id in _COMPILED_MODELS)
        return list(choose_peers(self.peers or ["all"] * compiles))

    def work(self, jobs: Iterable[Job], crew: Crew) -> None:
        def in_time(job: Job, worker: Worker) -> None:
            if self.seconds_left():
                job(worker)

        with crew:
            crew.work(partial(in_time, job) for job in jobs)

    def verify(self, case: Case, dtype: torch.dtype, route: str, worker: Worker) -> None:
        try:
            seconds = min(self.seconds_left(), _HUNG_SECONDS)
            rows = worker.run(verify_case, case, dtype, self.device, False, route, seconds=seconds)
        except JobLost as lost:
            if not self.seconds_left():
                return
            rows = [replace(blank_row(case, dtype, self.device, route), failure=str(lost))]
        if any(row.failure for row in rows):
            worker.stop()
        with self.lock:
            self.rows += rows
            write_atomically(self.out / STEPS["verify"], report_json(self.machine, self.rows).encode())

    def warm(self, case: Case, dtype: torch.dtype, worker: Worker) -> None:
        with suppress(JobLost):  # timing will meet the same fault, and report it
            worker.run(
                warm, case, dtype, self.device, self.peers_of(case), seconds=min(self.seconds_left(), _HUNG_SECONDS)
            )

    def bench(self, results: stored.Results, case: Case, dtype: torch.dtype, worker: Worker) -> None:
        try:
            result = worker.run(
                measure, case, dtype, self.device, self.peers_of(case), seconds=min(self.seconds_left(), _HUNG_SECONDS)
            )
        except JobLost as lost:
            if not self.seconds_left():
                return
            result = replace(blank_result(case, dtype, self.device), failure=str(lost))
        if result.failure:
            worker.stop()
        results.add(result)
        results.save(self.out / STEPS["bench"])
        print(f"{case.id}: {result.failure or 'timed'}", flush=True)

    def test(self, selection: str, shard: str) -> None:
        """Run the tests that the journal lacks, starting pytest again after each one that kills it."""
        journal = self.out.resolve() / STEPS["tests"]
        flags = ["-m", "gpu", "-k", selection, "-q", "--tb=short", "--continue-on-collection-errors"]
        command = [sys.executable, "-m", "pytest", "-p", "scripts.gpu_journal", "-p", "no:cacheprovider", *flags]
        environment = {**os.environ, gpu_journal.VARIABLE: str(journal), gpu_journal.SHARD: shard}
        while self.seconds_left():
            before = gpu_journal.read(journal)
            try:
                ran = subprocess.run(
                    command, cwd=_ROOT, env=environment, capture_output=True, text=True, timeout=self.seconds_left()
                )
            except subprocess.TimeoutExpired:
                self.unfinished = True
                return
            new = {test: entry for test, entry in gpu_journal.read(journal).items() if test not in before}
            if ran.returncode in (0, 5) or (ran.returncode == 1 and new):  # all passed, none was left, some failed
                return
            running = [test for test, entry in new.items() if entry["outcome"] == gpu_journal.STARTED]
            died = [test for test in running if gpu_journal.is_in(shard, test)]
            with journal.open("a") as file:
                for test in died if new else ["pytest"]:
                    file.write(gpu_journal.line(test, gpu_journal.FAILED, (ran.stdout + ran.stderr)[-3000:]))
            if not new or ran.returncode == 2:  # it cannot start, or was interrupted
                return

    def check(self, cases: Iterable[tuple[Case, torch.dtype]], tests: str | None, first: Iterable[Job] = ()) -> None:
        """Verify what has not been, and run the tests meanwhile."""
        done = {(row.id, row.dtype, row.route) for row in self.rows}
        jobs: list[Job] = [
            partial(self.verify, case, dtype, route)
            for (case, dtype), route in product(cases, kernel_routes(self.device))
            if (case.id, dtype_name(dtype), route) not in done and (route == "triton" or case.op.endswith("attention"))
        ]
        crew = Crew(self.device, _TESTS_BYTES)
        shards = 0 if tests is None else max(len(crew.workers) // 2, 1)
        with ThreadPoolExecutor(max(shards, 1)) as beside:
            testing = [beside.submit(self.test, str(tests), f"{number}/{shards}") for number in range(shards)]
            try:
                self.work([*first, *jobs], crew)
            except KeyboardInterrupt:
                self.deadline = 0  # so that the tests do not start again
                raise
        for shard in testing:
            shard.result()
        if testing:
            keep_tests(self.out / STEPS["tests"], but=[gpu_journal.STARTED])  # those that time cut short


def keep_tests(journal: Path, but: list[str]) -> None:
    kept = [gpu_journal.line(**entry) for entry in gpu_journal.read(journal).values() if entry["outcome"] not in but]
    write_atomically(journal, "".join(kept).encode())


def passed_rows(path: Path, machine: Machine) -> list[Row]:
    """Of an earlier run: the cases whose checks all passed."""
    if not path.exists():
        return []
    try:
        earlier = json.loads(path.read_bytes())
        earlier_machine, rows = dict(earlier["machine"]), [Row(**row) for row in earlier["checks"]]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"cannot resume {path}: it is not a report of verify") from None
    stored.check_resumable(path, earlier_machine, machine)
    failed = {(row.id, row.dtype, row.route) for row in rows if not row.passed}
    return [row for row in rows if (row.id, row.dtype, row.route) not in failed]


def telling_first(cases: Iterable[Case]) -> list[Case]:
    def rank(case: Case) -> int:
        return next((place for place, pattern in enumerate(_TELLING) if fnmatchcase(case.id, pattern)), len(_TELLING))

    return sorted(cases, key=rank)


def tune_routes(this: Run, cases: Iterable[Case]) -> bool:
    """Whether anything failed. It writes the user's own tuning file, where later runs look, and keeps a copy."""
    (target, path), deadline = prepare(this.device), time.monotonic() + this.seconds_left() / 3
    try:
        contests = rank_routes([case.real for case in cases], this.device, str(target.gpu), deadline=deadline)
    except OSError as error:
        print(f"FAILED: {error}")
        return True
    if path.exists():
        shutil.copyfile(path, this.out / STEPS["routes"])
    this.routes_left = any(contest.unmeasured for contest in contests)
    return print_contests(contests)


def gpu_run(
    ops: options.Ops = None,
    shapes: options.Shapes = None,
    dtypes: options.Dtypes = None,
    device: options.Device = "cuda",
    steps: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Some of routes, tests, verify and bench.")
    ] = None,
    tests: Annotated[str, typer.Option(metavar="EXPRESSION", help="Only these tests, as for pytest -k.")] = "",
    peers: Annotated[list[str] | None, typer.Option(metavar="PEER", help="As for bench.")] = None,
    models: Annotated[bool, typer.Option("--models", help="Only time the whole models.")] = False,
    out: Annotated[Path, typer.Option(metavar="FOLDER")] = Path("results/gpu"),
    seconds: Annotated[float, typer.Option(help="Stop after this long, keeping what is done.")] = 540,
    resume: Annotated[bool, typer.Option("--resume", help="Skip what has passed in --out.")] = False,
    force: options.Force = False,
) -> None:
    """Tune the routes, and run the GPU tests, verify and bench. Exits with 1 on a failure, and 3 if time ran out."""
    chosen = options.words(steps) or (
        ["routes", "bench"]
        if models
        else ["routes", "verify", "bench"]
        if (ops or shapes) and not tests
        else list(STEPS)
    )
    if unknown := set(chosen) - set(STEPS):
        raise ValueError(f"unknown step {unknown.pop()!r}. The steps are {', '.join(STEPS)}")
    cases, where = telling_first(options.choose_cases(ops, shapes, None, models)), choose_device(device)
    machine = describe(where)
    out.mkdir(parents=True, exist_ok=True)
    for step in chosen:
        check_writable(out / STEPS[step], overwrite=force or resume)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers are the parallelism
    deadline, journal = time.monotonic() + seconds, out / STEPS["tests"]
    choose_peers(options.words(peers))
    this = Run(out, where, machine, options.words(peers), models, deadline)
    results = stored.Results(machine)
    if resume:
        this.rows, results = passed_rows(out / STEPS["verify"], machine), stored.resume(out / STEPS["bench"], machine)
    if "tests" in chosen:
        if not resume:
            journal.write_bytes(b"")
        keep_tests(journal, but=[gpu_journal.STARTED, gpu_journal.FAILED])
    each_dtype = options.choose_dtypes(dtypes, options.DTYPES[::-1]) if "verify" in chosen else []
    checks = [(case, dtype) for dtype, case in product(each_dtype, cases)]
    timings = product(cases, options.choose_dtypes(dtypes, ["bfloat16"])) if "bench" in chosen else ()
    to_time = [job for job in timings if not results.has(blank_result(*job, where).key)]
    selection = tests if "tests" in chosen else None

    rejected = "routes" in chosen and machine.gpu and tune_routes(this, telling_first(CASES) if models else cases)
    this.deadline = deadline - this.seconds_left() / 2 if to_time else deadline
    this.check(checks, selection, first=[partial(this.warm, *job) for job in to_time])
    cut_short, this.unfinished, this.deadline = this.unfinished, False, deadline
    this.work([partial(this.bench, results, *job) for job in to_time], Crew(where, most=1))
    if cut_short:
        this.check(checks, selection)
    this.unfinished |= this.routes_left
    failed = report(this, results, list(gpu_journal.read(journal).values()) if "tests" in chosen else [])
    raise typer.Exit(1 if failed or rejected else 3 if this.unfinished else 0)


def report(this: Run, results: stored.Results, tests: list[dict[str, str]]) -> bool:
    """Whether anything failed."""
    if results.cases:
        print_results(results)
    if results.timed:
        plot(results, this.out / "bench.png")
    unpassed = [row for row in this.rows if not row.passed]
    if unpassed:
        print_rows(this.machine, unpassed)
    failed_tests = [entry for entry in tests if entry["outcome"] == gpu_journal.FAILED]
    for entry in failed_tests:
        print(f"FAILED {entry['test']}: {entry['report'].strip().splitlines()[-1:]}")
    print(f"tests: {dict(Counter(entry['outcome'] for entry in tests)) or 'none ran'}")
    print(f"verify: {len(this.rows) - len(unpassed)} of {len(this.rows)} checks passed. The results are in {this.out}.")
    if this.unfinished:
        print("Time ran out. Add --resume to go on.")
    return bool(any(row.failed for row in unpassed) or failed_tests or any(case.failure for case in results.cases))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(gpu_run)
    run(app, "make gpu ARGS=")
