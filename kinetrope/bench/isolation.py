"""Running jobs in a process of their own: after one bad access, a process can never use its GPU again."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from kinetrope.bench.verify import describe_failure

Result = TypeVar("Result")


class JobLost(Exception):
    """A job raised, crashed its process or ran out of time."""


class Worker:
    """One child process, started when first needed and again after `stop`."""

    def __init__(self) -> None:
        self._child: tuple[BaseProcess, Connection] | None = None

    def run(self, function: Callable[..., Result], *arguments: Any, seconds: float) -> Result:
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
            failure, result = connection.recv() if connection.poll(seconds) else (f"no answer in {seconds:.0f} s", None)
        except (EOFError, OSError):
            process.join()
            failure, result = f"its process died with status {process.exitcode}", None
        if failure is not None:
            self.stop()
            raise JobLost(failure)
        return result

    def stop(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            child[0].kill()
            child[0].join()


def _serve(connection: Connection) -> None:
    while True:
        try:
            function, arguments = connection.recv()
            connection.send((None, function(*arguments)))
        except (EOFError, KeyboardInterrupt):
            return
        except Exception as error:
            connection.send((describe_failure(error), None))
