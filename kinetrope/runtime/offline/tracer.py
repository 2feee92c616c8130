"""Following every memory access of interpreted kernels: bounds, races and bytes."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from kinetrope.runtime import offline
from kinetrope.runtime.context import watching
from kinetrope.runtime.launch import Launch, Runner
from kinetrope.runtime.targets import Target

_NOBODY, _SEVERAL = -1, -2


class AccessError(Exception):
    """A kernel reached outside its arguments, or two programs raced."""


@dataclass(frozen=True)
class Traffic:
    """The bytes of one argument in one launch. Lanes of one instruction that share an address count once."""

    kernel: str
    argument: str
    size: int
    read: int
    distinct_read: int
    written: int
    distinct_written: int


@contextmanager
def tracing() -> Iterator[list[Traffic]]:
    """Trace the kernels that this thread runs on CPU tensors. A bad access raises `AccessError` instead of happening.

    It runs each launch itself, so enter it inside any other hook on launches.
    """
    traffic: list[Traffic] = []

    def trace(launch: Launch, run: Runner) -> Runner:
        if not launch.is_triton:
            return run

        def traced(*tensors: Tensor | None) -> None:
            memory = _Memory(launch.name, launch.named(tensors))
            offline.harness.interpret(launch, tensors, memory.access)
            traffic.extend(memory.traffic())

        return traced

    with watching(Launch, trace):
        yield traffic


@contextmanager
def tracing_others(target: Target | None = None) -> Iterator[list[Traffic]]:
    """Interpret and trace the Triton kernels that other code launches.

    Each is first compiled for any `target`, since the interpreter runs much that the compiler refuses.
    """
    traffic: list[Traffic] = []

    def trace(kernel: Any, grid: tuple[int, ...], arguments: dict[str, Any], compile_for: Any) -> None:
        memory = _Memory(kernel.__name__, {name: x for name, x in arguments.items() if isinstance(x, Tensor)})
        if target is not None:
            compile_for(target)
        with offline.harness.with_libdevice(kernel):
            offline.harness.interpret_grid(kernel, grid, arguments, memory.access)
        traffic.extend(memory.traffic())

    with offline.harness.catching_launches(trace):
        yield traffic


class _Memory:
    """The elements of a launch's arguments, and who has touched each. A view's gaps are out of bounds."""

    def __init__(self, kernel: str, tensors: dict[str, Tensor]) -> None:
        self._kernel, self._tensors = kernel, tensors
        owned = [_addresses(tensor) for tensor in tensors.values()]
        self._addresses, first = np.unique(np.concatenate(owned), return_index=True)
        self._owner = np.repeat(np.arange(len(owned)), [len(addresses) for addresses in owned])[first]
        self._reader, self._writer = (np.full(len(first), _NOBODY, np.int32) for _ in range(2))
        self._reads, self._writes = (np.zeros(len(first), np.int32) for _ in range(2))

    def access(self, program: int, addresses: np.ndarray, is_store: bool | None) -> None:
        places = np.searchsorted(self._addresses, addresses).clip(max=len(self._addresses) - 1)
        strays = addresses[self._addresses[places] != addresses]
        if len(strays):
            self._fail(program, "reads" if is_store is False else "writes", "outside every argument", strays[0])
        if is_store is None:
            return
        self._forbid(program, places, self._writer, "that another program writes", is_store)
        if is_store:
            self._forbid(program, places, self._reader, "that another program reads", is_store)
            self._writer[places] = program
            self._writes[places] += 1
            if (np.diff(np.sort(places)) == 0).any():
                self._fail(program, "writes", "from two lanes at once", addresses[0])
        else:
            readers = self._reader[places]
            self._reader[places] = np.where((readers == _NOBODY) | (readers == program), program, _SEVERAL)
            self._reads[places] += 1  # once for each distinct place

    def traffic(self) -> Iterator[Traffic]:
        for number, (name, tensor) in enumerate(self._tensors.items()):
            reads, writes = (counts[self._owner == number] for counts in (self._reads, self._writes))
            counts = (len(reads), reads.sum(), np.count_nonzero(reads), writes.sum(), np.count_nonzero(writes))
            yield Traffic(self._kernel, name, *(int(count) * tensor.element_size() for count in counts))

    def _forbid(self, program: int, places: np.ndarray, users: np.ndarray, why: str, is_store: bool) -> None:
        contested = places[(users[places] != _NOBODY) & (users[places] != program)]
        if len(contested):
            self._fail(program, "writes" if is_store else "reads", why, self._addresses[contested[0]])

    def _fail(self, program: int, verb: str, why: str, address: int) -> None:
        name, tensor = min(self._tensors.items(), key=lambda item: (int(address) - item[1].data_ptr()) % 2**64)
        offset = (int(address) - tensor.data_ptr()) // tensor.element_size()
        # The innermost frame that is neither Triton's nor this folder's is the kernel's.
        others = (os.path.dirname(__file__), os.path.dirname(offline.harness.triton.__file__))
        frame = next(frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(others))
        raise AccessError(
            f"{os.path.basename(frame.filename)}, line {frame.lineno}: "
            f"program {program} of {self._kernel} {verb} an element {why}, at {name} + {offset}"
        )


def _addresses(tensor: Tensor) -> np.ndarray:
    addresses = np.array(tensor.data_ptr(), np.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        addresses = addresses[..., None] + np.arange(size) * (stride * tensor.element_size())
    return addresses.ravel()
