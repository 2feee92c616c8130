"""Watching launches from outside: which kernels ran, and whether they wrote all of their output."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import Tensor

from kinetrope.runtime.context import watching
from kinetrope.runtime.launch import Launch, Runner


@contextmanager
def recording() -> Iterator[list[Launch]]:
    """Collect the launches that this thread makes."""
    launches: list[Launch] = []

    def record(launch: Launch, run: Runner) -> Runner:
        def recorded(*tensors: Tensor | None) -> None:
            run(*tensors)
            launches.append(launch)

        return recorded

    with watching(Launch, record):
        yield launches


def poisoning() -> AbstractContextManager[None]:
    """Fill each kernel's outputs with NaN before it runs, so that an element it skips shows.

    An output that the launch before also had is left alone: the two fill it between them.
    """
    latest: list[weakref.ref[Tensor]] = []

    def poison(launch: Launch, run: Runner) -> Runner:
        def poisoned(*tensors: Tensor | None) -> None:
            outputs = [tensor for name, tensor in launch.named(tensors).items() if name.startswith("out")]
            for tensor in outputs:
                if tensor.is_floating_point() and not any(earlier() is tensor for earlier in latest):
                    tensor.fill_(float("nan"))
            latest[:] = map(weakref.ref, outputs)
            run(*tensors)

        return poisoned

    return watching(Launch, poison)
