"""Writing frames to a video as they are made, for `rollout` and `video`."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kinetrope.cli.display import printable

if TYPE_CHECKING:
    from kinetrope.media import VideoWriter


def write_video(video: "VideoWriter | None", steps: Iterable[Any], update: Callable[..., None]) -> str:
    """Writes each step's frames, and returns what to tell the user. The video plays however this ends."""
    if video is None:  # on a rank that only helps to make them
        deque(steps, maxlen=0)
        return ""
    update("first step", steps=0)
    try:
        with video:
            began = time.perf_counter()
            for step, frames in enumerate(steps):
                if step < 2:  # the first step also compiles, so it counts only while it is the only one
                    counted, start, writing = 0, began, 0.0
                made = time.perf_counter()
                video.write(frames)
                began = time.perf_counter()
                counted, seconds, writing = counted + len(frames), began - start, writing + began - made
                update(f"{counted / seconds:.2f} frames per second")
    except BaseException:
        if video.frames:
            print(f"Stopped early. The frames so far are in {printable(video.path)}.", file=sys.stderr)
        raise
    return (
        f"Wrote {video.frames} frames of {frames.shape[2]}×{frames.shape[1]} to {printable(video.path)}.\n"
        f"{counted / seconds:.2f} frames per second {'after the first step' if step else 'with start-up'}; "
        f"{counted / (seconds - writing):.2f} without writing the video."
    )
