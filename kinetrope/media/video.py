"""Streaming frames to a video file that plays however the writing ends."""

import os
from fractions import Fraction
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from kinetrope._files import check_writable
from kinetrope.media.h264 import tag_colours, to_yuv

if TYPE_CHECKING:
    from av.video.stream import VideoStream

# Each frame is a fragment of its own, flushed at once. Closing turns them into an ordinary MP4, which seeks better.
_MUXER = {"movflags": "hybrid_fragmented+frag_every_frame+empty_moov+default_base_moof", "flush_packets": "1"}
# With zerolatency the encoder holds no frames back, for a kill to lose.
_ENCODER = {"preset": "veryfast", "tune": "zerolatency", "crf": "18"}
_HEADER_BYTES = 4096  # more than all that closing rewrites


class VideoWriter:
    """A context manager that writes H.264 in an MP4. A killed process or a full disk leaves a file that plays.

    No file is made until the first frame. A file that exists is replaced only with `overwrite`, and only when the
    block ends without an exception; until then the frames go to `NAME.partial.mp4`. `path` is where they are.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = False, fps: float = 60) -> None:
        self.path = Path(path)
        self._rate = Fraction(fps).limit_denominator(1001)
        self.frames = 0
        if self.path.suffix.lower() != ".mp4":
            raise ValueError(f"cannot write {path}: the name of a video must end in .mp4")
        check_writable(self.path, overwrite)
        if find_spec("av") is None:
            raise ImportError("writing a video needs PyAV: pip install av")
        self._target, self._overwrite = self.path.resolve(), overwrite
        self._stream: VideoStream | None = None
        self._whole_bytes, self._failed = 0, False  # up to the end of the last fragment that was written whole

    def write(self, frames: NDArray[np.uint8]) -> None:
        """Append uint8 RGB `[n, height, width, 3]`. The sides are even, and the same in every call."""
        if frames.dtype != np.uint8 or frames.shape[3:] != (3,) or frames.shape[1] % 2 or frames.shape[2] % 2:
            raise ValueError(f"frames must be uint8 [n, h, w, 3] with even sides, got {frames.dtype} {frames.shape}")
        stream = self._stream or self._open(*frames.shape[1:3])
        if frames.shape[1:3] != (stream.height, stream.width):
            raise ValueError(f"frames must stay {stream.height} high and {stream.width} wide, got {frames.shape}")
        for pixels in frames:
            frame = to_yuv(pixels, self.frames, self._reformatter)
            try:
                self._container.mux(stream.encode(frame))
            except OSError as error:
                self._failed = True
                raise OSError(error.errno, os.strerror(error.errno or 0), str(self.path)) from None
            self.frames, self._whole_bytes = self.frames + 1, self.path.stat().st_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._stream is None:
            return
        failure = self._close(self._stream)
        if self.frames == 0:
            self.path.unlink()
        if failure is not None and kind is None:
            raise OSError(failure.errno, os.strerror(failure.errno or 0), str(self.path))
        if (
            self.frames
            and not self._failed
            and kind is None
            and self._overwrite
            and self.path.resolve() != self._target
        ):
            self.path = self.path.replace(self._target)

    def _close(self, stream: "VideoStream") -> OSError | None:
        """Closing first rewrites the header and then appends an index. If that fails, the fragments are put back."""
        failure = None
        with self.path.open("r+b", buffering=0) as file:
            header = file.read(_HEADER_BYTES)
            try:
                with self._container:
                    self._container.mux(stream.encode(None))
            except OSError as error:
                failure, self._failed = error, True
            if self._failed:
                file.truncate(self._whole_bytes)
                file.seek(0)
                file.write(header[: self._whole_bytes])
                self.frames = max(self.frames - 1, 0)  # a frame's fragment is written when the next one comes
        return failure

    def _open(self, height: int, width: int) -> "VideoStream":
        import av

        self.path = self._claim_name()
        container = av.open(self.path.resolve(), "w", format="mp4", container_options=_MUXER)
        stream = container.add_stream("libx264", self._rate, _ENCODER, height=height, width=width, pix_fmt="yuv420p")
        tag_colours(stream.codec_context)
        self._container, self._stream, self._reformatter = container, stream, av.video.reformatter.VideoReformatter()
        return stream

    def _claim_name(self) -> Path:
        """Created exclusively, since another run may have taken the name while this one loaded its model."""
        name, numbers = self.path, count(1)
        while True:
            try:
                name.resolve().touch(exist_ok=False)
                return name
            except FileExistsError:
                number = next(numbers)
                name = self._target.with_stem(f"{self._target.stem}.partial{number if number > 1 else ''}")
