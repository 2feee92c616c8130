"""`make gpu`: the GPU tests, `verify` and `bench` in one short run, from a plain checkout.

Most of the time goes to compiling, so several processes verify, and fill the compilers' caches, beside the tests.
Timing then has the GPU to itself. Each result is saved as it comes.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated

import torch
import typer

from kinetrope._files import check_writable, write_atomically
from kinetrope.bench import results as stored
from kinetrope.bench.cases import Case
from kinetrope.bench.isolation import JobLost, Worker
from kinetrope.bench.machine import Machine, choose_device, describe
from kinetrope.bench.measure import blank_result, choose_peers, measure, warm
from kinetrope.bench.plot import plot
from kinetrope.bench.verify import Row, blank_row, dtype_name, report_json, verify_case
from kinetrope.cli import options, run
from kinetrope.cli.bench_report import print_results
from kinetrope.cli.verify import print_rows

STEPS = {"tests": "tests.log", "verify": "verify.json", "bench": "bench.json"}

_ROOT = Path(__file__).resolve().parents[1]
_MOST_WORKERS = 6  # each holds a case's tensors on the GPU
_HUNG_SECONDS = 300
_ALL_PASSED = "\nThe tests passed.\n"

Job = Callable[[Worker], None]


@dataclass
class Run:
    out: Path
    device: torch.device
    machine: Machine
    peers: list[str]
    deadline: float
    rows: list[Row] = field(default_factory=list)
    unfinished: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        self.unfinished |= left <= 0
        return max(left, 0)

    def work(self, jobs: Iterable[Job], workers: int) -> None:
        waiting = deque(jobs)

        def serve(worker: Worker) -> None:
            with suppress(IndexError):
                while waiting and self.seconds_left():
                    waiting.popleft()(worker)

        crew = [Worker() for _ in range(workers)]
        with ThreadPoolExecutor(workers) as threads:
            try:
                list(threads.map(serve, crew))
            except KeyboardInterrupt:
                self.deadline = 0  # so that the jobs cut short are not recorded as failures
                raise
            finally:
                for worker in crew:
                    worker.stop()

    def verify(self, case: Case, dtype: torch.dtype, worker: Worker) -> None:
        try:
            rows = worker.run(verify_case, case, dtype, self.device, seconds=min(self.seconds_left(), _HUNG_SECONDS))
        except JobLost as lost:
            if not self.seconds_left():
                return
            rows = [replace(blank_row(case, case.small, dtype, self.device), failure=str(lost))]
        if any(row.failure for row in rows):
            worker.stop()
        with self.lock:
            self.rows += rows
            write_atomically(self.out / STEPS["verify"], report_json(self.machine, self.rows).encode())

    def warm(self, case: Case, dtype: torch.dtype, worker: Worker) -> None:
        with suppress(JobLost):  # timing will meet the same fault, and report it
            worker.run(warm, case, dtype, self.device, self.peers, seconds=self.seconds_left())

    def bench(self, results: stored.Results, case: Case, dtype: torch.dtype, worker: Worker) -> None:
        try:
            result = worker.run(
                measure, case, dtype, self.device, self.peers, seconds=min(self.seconds_left(), _HUNG_SECONDS)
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

    def test(self, ops: list[str]) -> bool:
        """Whether none failed."""
        selection = ["-k", " or ".join(ops)] if ops else []
        command = [
            sys.executable,
            "-u",
            "-m",
            "pytest",
            "-m",
            "gpu",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            *selection,
        ]
        with (self.out / STEPS["tests"]).open("w") as log:
            try:
                status = subprocess.run(
                    command, cwd=_ROOT, stdout=log, stderr=log, timeout=self.seconds_left()
                ).returncode
            except subprocess.TimeoutExpired:
                self.unfinished = True
                return True
            passed = status == 0 or (status == 5 and bool(ops))  # 5: the selection left no test
            log.write(_ALL_PASSED if passed else "")
        return passed


def passed_rows(path: Path, machine: Machine) -> list[Row]:
    """Of an earlier run: the cases whose checks all passed."""
    if not path.exists():
        return []
    earlier = json.loads(path.read_bytes())
    if earlier["machine"] != asdict(machine):
        raise ValueError(f"cannot resume {path}: it comes from another machine or commit")
    failed = {(row["id"], row["dtype"]) for row in earlier["checks"] if not row["passed"]}
    return [Row(**row) for row in earlier["checks"] if (row["id"], row["dtype"]) not in failed]


def gpu_run(
    ops: options.Ops = None,
    shapes: options.Shapes = None,
    dtypes: options.Dtypes = None,
    device: options.Device = "cuda",
    steps: Annotated[list[str] | None, typer.Option(metavar="STEP", help="Some of tests, verify and bench.")] = None,
    peers: Annotated[list[str] | None, typer.Option(metavar="PEER", help="As for bench.")] = None,
    models: Annotated[bool, typer.Option("--models", help="Only time the whole models.")] = False,
    out: Annotated[Path, typer.Option(metavar="FOLDER")] = Path("results/gpu"),
    seconds: Annotated[float, typer.Option(help="Stop after this long, keeping what is done.")] = 540,
    resume: Annotated[bool, typer.Option("--resume", help="Skip what has passed in --out.")] = False,
    force: options.Force = False,
) -> None:
    """Run the GPU tests, verify and bench. Exits with 1 on a failure, and with 3 if time ran out first."""
    chosen = options.words(steps) or (["bench"] if models else list(STEPS))
    if unknown := set(chosen) - set(STEPS):
        raise ValueError(f"unknown step {unknown.pop()!r}. The steps are {', '.join(STEPS)}")
    cases, where = options.choose_cases(ops, shapes, None, models), choose_device(device)
    machine = describe(where)
    out.mkdir(parents=True, exist_ok=True)
    for step in chosen:
        check_writable(out / STEPS[step], overwrite=force or resume)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the workers are the parallelism
    this = Run(out, where, machine, list(choose_peers(options.words(peers), where)), time.monotonic() + seconds)
    results, log = stored.Results(machine), out / STEPS["tests"]
    if resume:
        this.rows, results = passed_rows(out / STEPS["verify"], machine), stored.resume(out / STEPS["bench"], machine)
    verified = {(row.id, row.dtype) for row in this.rows}
    checks = product(cases, options.choose_dtypes(dtypes, options.DTYPES)) if "verify" in chosen else ()
    timings = product(cases, options.choose_dtypes(dtypes, ["bfloat16"])) if "bench" in chosen else ()
    to_verify = [(case, dtype) for case, dtype in checks if (case.id, dtype_name(dtype)) not in verified]
    to_time = [job for job in timings if not results.has(blank_result(*job, where).key)]
    testing = "tests" in chosen and not (resume and log.exists() and log.read_text().endswith(_ALL_PASSED))

    with ThreadPoolExecutor(1) as beside:
        tests = beside.submit(this.test, options.words(ops)) if testing else None
        jobs = [*(partial(this.verify, *job) for job in to_verify), *(partial(this.warm, *job) for job in to_time)]
        this.work(jobs, workers=max(1, min(_MOST_WORKERS, (os.cpu_count() or 1) // 2)))
    this.work((partial(this.bench, results, *job) for job in to_time), workers=1)

    if results.timed:
        print_results(results)
        plot(results, out / "bench.png")
    failed_rows = [row for row in this.rows if not row.passed]
    if failed_rows:
        print_rows(machine, failed_rows)
    if "tests" in chosen:
        print(log.read_text()[-3000:])
    print(f"verify: {len(this.rows) - len(failed_rows)} of {len(this.rows)} checks passed. The results are in {out}.")
    if this.unfinished:
        print("Time ran out. Add --resume to go on.")
    failed = failed_rows or any(case.failure for case in results.cases) or (tests is not None and not tests.result())
    raise typer.Exit(1 if failed else 3 if this.unfinished else 0)


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(gpu_run)
    run(app, "make gpu ARGS=")
