"""Writing frames to a video as they are made, for `rollout` and `video`."""

import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from kinetrope.cli.display import printable

if TYPE_CHECKING:
    from kinetrope.media import VideoWriter


def write_video(video: "VideoWriter | None", steps: Iterable[Any], update: Callable[[str, int], None]) -> str:
    """Writes each step's frames, and returns what to tell the user. The video plays however this ends."""
    if video is None:  # on a rank that only helps to make them
        deque(steps, maxlen=0)
        return ""
    update("first step", 0)
    speed = _Speed()
    with _reporting_a_stop(video), video:
        for frames in steps:
            speed.made(len(frames))
            video.write(frames)
            speed.written()
            update(f"{speed.overall:.2f} frames per second", 1)
    return f"Wrote {video.frames} frames of {frames.shape[2]}×{frames.shape[1]} to {printable(video.path)}.\n{speed}"


class _Speed:
    """Frames per second. The first step also compiles, so it counts only while it is the only one."""

    def __init__(self) -> None:
        self._steps = self._frames = 0
        self._making = self._writing = 0.0
        self._last = time.perf_counter()

    def made(self, frames: int) -> None:
        self._steps += 1
        if self._steps == 2:
            self._frames, self._making, self._writing = 0, 0.0, 0.0
        self._frames += frames
        self._making += self._lap()

    def written(self) -> None:
        self._writing += self._lap()

    @property
    def overall(self) -> float:
        return self._frames / (self._making + self._writing)

    def __str__(self) -> str:
        when, making = "after the first step" if self._steps > 1 else "with start-up", self._frames / self._making
        return f"{self.overall:.2f} frames per second {when}; {making:.2f} without writing the video."

    def _lap(self) -> float:
        start, self._last = self._last, time.perf_counter()
        return self._last - start


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """By an exception, as Ctrl-C does, so that the video is closed."""
    earlier = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextmanager
def _reporting_a_stop(video: "VideoWriter") -> Iterator[None]:
    try:
        yield
    except BaseException:
        if video.frames:
            print(f"Stopped early. The frames so far are in {printable(video.path)}.", file=sys.stderr)
        raise
