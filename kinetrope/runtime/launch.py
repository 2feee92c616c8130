"""Running a planned kernel: compiled on a GPU, interpreted on the CPU, or as a tool that watches it asks.

A *call* is the dataclass of an op's arguments. A kernel takes its call's tensors first, in their order there.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, fields
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from kinetrope.runtime import offline
from kinetrope.runtime.context import TRITON_LOCK, hooked, watching

Runner = Callable[..., None]  # takes a kernel's tensors, in order
Plan = Callable[[Any], list[Tensor]]  # takes an op's call and returns its outputs
Allocator = Callable[[], Tensor]


@dataclass(frozen=True)
class Launch:
    """Everything about a launch but its tensors, which are a kernel's leading parameters.

    Those may be grouped in named tuples. Tensors named `out*` are fresh buffers that the kernel must fill. Grids have
    one axis, since the other two stop at 65,535.
    """

    kernel: Any
    programs: int
    arguments: dict[str, Any]
    warps: int = 0  # a CPU kernel has none
    stages: int = 1
    registers: int | None = None  # for each thread at the start, if its warps then trade them
    # Takes the tensors, and gives the TMA descriptors that follow them.
    describe: Callable[..., tuple[Any, ...]] = lambda *tensors: ()

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def is_triton(self) -> bool:
        return self.warps > 0

    @property
    def keywords(self) -> dict[str, Any]:
        # Triton 3.9 warns that fused multiply-adds will no longer be the default.
        options = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": True}
        return self.arguments | options | ({} if self.registers is None else {"maxnreg": self.registers})

    def compile(self, tensors: tuple[Any, ...]) -> Any:
        """The binary for the current GPU. The tensors may be on any device, meta included."""
        with TRITON_LOCK:
            return self.kernel.run(*tensors, *self.describe(*tensors), grid=(1,), warmup=True, **self.keywords)

    def named(self, tensors: tuple[Any, ...]) -> dict[str, Tensor]:
        found: dict[str, Any] = {}
        for name, given in zip(self.kernel.arg_names, tensors, strict=False):
            found |= given._asdict() if hasattr(given, "_asdict") else {name: given}
        return {name: tensor for name, tensor in found.items() if tensor is not None}


def prepare(kernel: Any, device: torch.device, programs: int, warps: int, stages: int = 1, **arguments: Any) -> Runner:
    """A function that launches `kernel` on the tensors it is given. `arguments` may set `Launch`'s options too."""
    if programs == 0:
        return _launch_nothing
    options = {name: arguments.pop(name) for name in ("registers", "describe") if name in arguments}
    launch = Launch(kernel, programs, arguments, warps, stages, **options)
    run: Runner
    if device.type == "cuda":
        run = CompiledRunner(launch, device)
    elif device.type == "cpu":
        run = lambda *tensors: offline.harness.interpret(launch, tensors)  # noqa: E731
    elif device.type == "meta":
        run = _launch_nothing
    else:
        raise ValueError(f"the triton backend runs on CUDA, ROCm and CPU tensors, got tensors on {device}")
    return hooked(launch, run)


def filling(launch: Runner, call: Any, *outputs: Allocator | None) -> Plan:
    """The plan of an op that is one launch, on its call's tensors and then on fresh outputs."""
    tensors = getter(tensor_names(type(call)))

    def run(call: Any) -> list[Tensor]:
        made = [None if new is None else new() for new in outputs]
        launch(*tensors(call), *made)
        return [out for out in made if out is not None]

    return run


def allocator(like: Tensor, shape: Sequence[int] | None = None, **options: Any) -> Allocator:
    """A function that makes an empty tensor, with `like`'s shape, dtype and device unless told otherwise."""
    options = {"dtype": like.dtype, "device": like.device, **options}
    sizes: Sequence[Any] = (like.shape if shape is None else shape) or [()]
    return partial(torch.empty, *sizes, **options)  # torch parses separate sizes faster than a tuple


def tensor_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if field.type in (Tensor, Tensor | None))


def getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """A function that gives these fields of a call, always as a tuple."""
    return attrgetter(*names) if len(names) > 1 else lambda call: tuple(getattr(call, name) for name in names)


def strides_of(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    """The strides of the `axes` axes before the last, with 0 for an axis that is absent or has one entry."""
    if tensor is None:
        return (0,) * axes
    strides = [0 if size == 1 else step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    return (0,) * (axes - len(strides)) + tuple(strides)


def named_strides(axes: int, **tensors: Tensor | None) -> dict[str, Any]:
    """`strides_of` each tensor, as a kernel's argument `NAME_strides`."""
    return {f"{name}_strides": strides_of(tensor, axes) for name, tensor in tensors.items()}


def _launch_nothing(*tensors: Tensor | None) -> None:
    pass


class CompiledRunner:
    """Launches through Triton's JIT once, then calls the binary directly.

    The JIT inspects every argument on every call, which takes longer than a small kernel runs. In a plan only the
    pointers change, and all that a binary assumes of them is 16-byte alignment.
    """

    def __init__(self, launch: Launch, device: torch.device) -> None:
        self._launch = launch
        self._gpu = device.index
        self._grid = (launch.programs, 1, 1)
        self._values = tuple(launch.arguments[name] for name in launch.kernel.arg_names if name in launch.arguments)
        self._binaries: dict[int, Runner] = {}

    def __call__(self, *tensors: Any) -> None:
        if self._gpu is not None and self._gpu != torch.cuda.current_device():
            with torch.cuda.device(self._gpu):
                return self(*tensors)
        misaligned = 0
        for given in tensors:
            if isinstance(given, tuple):
                for tensor in given:
                    misaligned = 2 * misaligned + (tensor is not None and tensor.data_ptr() % 16 != 0)
            elif given is not None:
                misaligned = 2 * misaligned + (given.data_ptr() % 16 != 0)
        binary, descriptors = self._binaries.get(misaligned), self._launch.describe(*tensors)
        if binary is not None:
            return binary(*tensors, *descriptors, *self._values)
        with TRITON_LOCK:
            compiled = self._launch.kernel[self._grid](*tensors, *descriptors, **self._launch.keywords)
        # AMD binaries also assume things about the size of each tensor's storage.
        if compiled is not None and not torch.version.hip:
            self._binaries[misaligned] = compiled[self._grid]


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
