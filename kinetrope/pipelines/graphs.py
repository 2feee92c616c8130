"""Running functions of tensors as CUDA graphs, each captured the first time that it meets a shape.

torch keeps one cuBLAS workspace for each stream, and newer releases free it when any graph captured on that stream is
destroyed. `torch.cuda.Stream` deals the same 32 streams to everyone in turn, so we capture on streams of our own.
"""

import ctypes
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor

from kinetrope.runtime.context import context

# Takes stream ids and then other tensors. It must change no stream when all the ids are −1.
Capturable = Callable[..., tuple[Tensor, ...]]
Result = TypeVar("Result")

_NON_BLOCKING = 1  # or work on the default stream, from any thread, would break a capture
_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


@contextmanager
def outside_callers_modes() -> Iterator[None]:
    """No gradients, autocast or inference mode. A pipeline's tensors and graphs outlive any mode."""
    with torch.inference_mode(False), torch.no_grad():
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield


class Capturer:
    """Graphs of the current GPU that share a stream and their working memory. None is destroyed before all are."""

    def __init__(self) -> None:
        idle = _idle_streams[torch.cuda.current_device()]
        try:
            self._stream = idle.pop()
        except IndexError:
            self._stream = _new_stream()
        self._memory = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, _retire, self._graphs, self._stream, idle).atexit = False

    def capture(self, function: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """A function that replays `function`, and the result that each replay overwrites.

        Run it once first, on any other stream. This one's workspace is then made here, in the graphs' own memory.
        """
        number = len(self._graphs)
        self._graphs.append(torch.cuda.CUDAGraph())  # kept even if its capture fails
        # Another thread, say one that encodes video, may go on using the GPU meanwhile.
        with (
            _without_collector(),
            torch.cuda.graph(self._graphs[number], self._memory, self._stream, capture_error_mode="thread_local"),
        ):
            result = function()
        return lambda: self._graphs[number].replay(), result


@contextmanager
def _without_collector() -> Iterator[None]:
    """It may destroy a dropped model's graphs or unpin its memory, which CUDA forbids to a thread that captures."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _retire(graphs: list[torch.cuda.CUDAGraph], stream: torch.cuda.Stream, idle: list[torch.cuda.Stream]) -> None:
    graphs.clear()
    idle.append(stream)


def _new_stream() -> torch.cuda.Stream:
    """From the runtime that torch has loaded, since torch's own binding makes only blocking streams."""
    major = (torch.version.hip or torch.version.cuda or "").partition(".")[0]
    prefix, windows_library = ("hip", "amdhip64") if torch.version.hip else ("cuda", "cudart64")
    runtime = ctypes.CDLL(f"{windows_library}_{major}.dll" if sys.platform == "win32" else None)
    handle = ctypes.c_void_p()
    torch.cuda.check_error(runtime[f"{prefix}StreamCreateWithFlags"](ctypes.byref(handle), _NON_BLOCKING))
    return torch.cuda.ExternalStream(handle.value)


class Graphs:
    """The graphs of one pool of worlds, or of one generation. Unless `enabled`, functions run as they are."""

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self._device, self._enabled = device, enabled
        self._replays: dict[Hashable, Capturable] = {}
        # The graphs can share their working memory, since each one's outputs are copied before another runs.
        self._capturer: Capturer | None = None

    def get(self, function: Capturable, *inputs: Tensor) -> Capturable:
        """A stand-in for `function` on inputs like these. Getting it changes no stream."""
        if not self._enabled:
            return function
        key = (function.__name__, context.backend, *((x.shape, x.dtype) for x in inputs))
        if key not in self._replays:
            with torch.cuda.device(self._device):
                self._replays[key] = self._capture(function, [x.clone() for x in inputs])
        return self._replays[key]

    def _capture(self, function: Capturable, fixed: list[Tensor]) -> Capturable:
        # Kernels compile and libraries choose algorithms on a first run, which cannot be captured. It runs on padding.
        fixed[0].fill_(-1)
        function(*fixed)
        capturer = self._capturer or Capturer()
        replay_graph, outputs = capturer.capture(lambda: function(*fixed))
        self._capturer = capturer  # only now, so that a first capture that fails gives its memory back

        def replay(*inputs: Tensor) -> tuple[Tensor, ...]:
            for place, x in zip(fixed, inputs, strict=True):
                place.copy_(x)
            replay_graph()
            return tuple(output.clone() for output in outputs)

        return replay
