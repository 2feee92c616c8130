"""Running jobs in processes of their own. Only ending its process stops a kernel that hangs, and after one bad access
a process can never use its GPU again."""

import multiprocessing
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import torch

from kinetrope.verify.check import describe_failure

Result = TypeVar("Result")

_MOST_WORKERS = 8
_WORKER_BYTES = 8 * 2**30  # each holds a case's tensors on the GPU, and its check in float64


class JobLost(Exception):
    """A job raised, crashed its process or ran out of time."""


class JobHung(JobLost):
    """It ran out of time."""


class JobOutOfMemory(JobLost):
    """The GPU had too little free."""


class Worker:
    """One child process, started when first needed and again after `stop`."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None
        self._dismissed = False

    def run(self, function: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
        if self._dismissed:
            raise KeyboardInterrupt
        if self._child is None:
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            ours, theirs = context.Pipe()
            started = context.Process(target=_serve, args=(theirs,))
            started.start()
            theirs.close()
            self._child = started, ours
        process, connection = self._child
        result: Any
        try:
            connection.send((function, arguments))
            if not connection.poll(seconds):
                self.stop()
                raise JobHung(f"no answer in {seconds:.0f} s")
            failure, result = connection.recv()
        except (EOFError, OSError):
            process.join()
            failure, result = JobLost(f"its process died with status {process.exitcode}"), None
        if self._dismissed:
            raise KeyboardInterrupt  # the job was cut short, and must not be recorded as a failure
        if failure is not None:
            self.stop()
            raise failure
        return result

    def dismiss(self) -> None:
        """From another thread, for good."""
        self._dismissed = True
        self.stop()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child[0].kill()
            child[0].join()


class Crew(AbstractContextManager):
    """As many workers as the cores and the device's memory allow. Most of a job is compiling, on one core."""

    def __init__(self, device: torch.device, spare_bytes: int = 0, most: int = _MOST_WORKERS) -> None:
        room = most
        if device.type == "cuda":
            room = (torch.cuda.get_device_properties(device).total_memory - spare_bytes) // _WORKER_BYTES
        self.workers = [Worker() for _ in range(max(1, min(most, room, (os.cpu_count() or 1) // 2)))]

    def __exit__(self, *error: object) -> None:
        for worker in self.workers:
            worker.stop()

    def work(self, jobs: Iterable[Callable[[Worker], object]]) -> None:
        """Give each job, in order, the next worker that is free."""
        listed = list(jobs)
        waiting = iter(listed)  # threads can share a list's iterator, but not a generator

        def serve(worker: Worker) -> None:
            for job in waiting:
                job(worker)

        with ThreadPoolExecutor(len(self.workers)) as threads:
            try:
                list(threads.map(serve, self.workers))
            except BaseException:
                listed.clear()
                for worker in self.workers:
                    worker.dismiss()
                raise


def on_each_core(calls: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Their results, in order."""
    cores, context = min(torch.get_num_threads(), _MOST_WORKERS // 2), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(cores, context, torch.set_num_threads, (1,)) as pool:
        yield from pool.map(operator.call, calls)


def _serve(connection: Connection) -> None:
    while True:
        try:
            function, arguments = connection.recv()
            connection.send((None, function(*arguments)))
        except (EOFError, KeyboardInterrupt):
            return
        except Exception as error:
            kind = JobOutOfMemory if isinstance(error, torch.OutOfMemoryError) else JobLost
            connection.send((kind(describe_failure(error)), None))
