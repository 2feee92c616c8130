"""Capturing CUDA graphs whose cuBLAS workspace lives as long as they do.

torch keeps one workspace for each stream, and newer releases free it when any graph captured on that stream is
destroyed. `torch.cuda.Stream` deals the same 32 streams to everyone in turn, so we capture on streams of our own.
"""

import ctypes
import gc
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

Result = TypeVar("Result")

_NON_BLOCKING = 1  # or work on the default stream, from any thread, would break a capture
_idle_streams: defaultdict[int, list[torch.cuda.Stream]] = defaultdict(list)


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
