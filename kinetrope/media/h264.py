"""RGB frames to H.264: a file that plays however the writing ends, or a live stream that holds no frame back."""

import os
from contextlib import AbstractContextManager
from fractions import Fraction
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from kinetrope._files import check_writable

if TYPE_CHECKING:
    from av import VideoCodecContext, VideoFrame, VideoStream
    from av.video.reformatter import VideoReformatter

_BT709 = 1
_BITS_A_PIXEL = 0.2  # at most: 11 Mbit/s at 720p and 60 frames a second
_X264 = {"preset": "ultrafast", "tune": "zerolatency", "crf": "21", "threads": "4"}
_NVENC = {"preset": "p1", "tune": "ull", "zerolatency": "1", "delay": "0", "rc": "cbr"}
# Each frame is a fragment of its own, flushed at once. Closing turns them into an ordinary MP4, which seeks better.
_MUXER = {"movflags": "hybrid_fragmented+frag_every_frame+empty_moov+default_base_moof", "flush_packets": "1"}
# With zerolatency the encoder holds no frames back, for a kill to lose.
_FILE_X264 = {"preset": "veryfast", "tune": "zerolatency", "crf": "18"}
_HEADER_BYTES = 4096  # more than all that closing rewrites


def _to_yuv(pixels: NDArray[np.uint8], number: int, reformatter: "VideoReformatter") -> "VideoFrame":
    from av import VideoFrame

    frame = VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), format="rgb24")
    frame = reformatter.reformat(frame, format="yuv420p", dst_colorspace=_BT709, dst_color_range="MPEG")
    frame.pts = number
    return frame


def _tag_colours(codec: "VideoCodecContext") -> None:
    """Untagged, a player guesses the colours from the frame's size."""
    codec.colorspace = codec.color_primaries = codec.color_trc = _BT709


class LiveEncoder:
    """One frame in, its bytes out, in Annex B. It uses NVENC on the GPU numbered `gpu` if it can, and else x264."""

    def __init__(self, size: tuple[int, int], fps: float, gpu: int | None = None) -> None:
        import av

        if size[0] % 2 or size[1] % 2:
            raise ValueError(f"H.264 needs frames with even sides, got {size[1]}×{size[0]}")
        self._size, self._rate = size, Fraction(fps).limit_denominator(1001)
        self._reformatter, self._frames = av.video.reformatter.VideoReformatter(), 0
        try:
            nvenc = None if gpu is None else self._open("h264_nvenc", {**_NVENC, "gpu": str(gpu)})
        except (av.FFmpegError, av.codec.codec.UnknownCodecError):  # an A100 or H100 has none, a GeForce few sessions
            nvenc = None
        self._codec = nvenc or self._open("libx264", _X264)

    def encode(self, pixels: NDArray[np.uint8], key: bool) -> bytes:
        """A `key` frame needs none before it, and no later frame looks further back."""
        from av.video.frame import PictureType

        frame = _to_yuv(pixels, self._frames, self._reformatter)
        frame.pict_type = PictureType.I if key else PictureType.NONE
        self._frames += 1
        return b"".join(map(bytes, self._codec.encode(frame)))

    def _open(self, name: str, options: dict[str, str]) -> "VideoCodecContext":
        import av

        codec: Any = av.CodecContext.create(name, "w")
        (codec.height, codec.width), codec.pix_fmt = self._size, "yuv420p"
        codec.framerate, codec.time_base = self._rate, 1 / self._rate
        _tag_colours(codec)
        rate = max(round(_BITS_A_PIXEL * codec.height * codec.width * self._rate), 1_000_000)
        # Nothing is lost on a WebSocket, so no key frame is due. Baseline has no B-frames for a decoder to wait for.
        common = {"profile": "baseline", "bf": "0", "g": str(2**30), "forced-idr": "1"}
        codec.options = {**common, "b": str(rate), "maxrate": str(rate), "bufsize": str(rate // 8), **options}
        codec.open()
        return codec


class VideoWriter(AbstractContextManager["VideoWriter"]):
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
            frame = _to_yuv(pixels, self.frames, self._reformatter)
            try:
                self._container.mux(stream.encode(frame))
            except OSError as error:
                self._failed = True
                raise OSError(error.errno, os.strerror(error.errno or 0), str(self.path)) from None
            self.frames, self._whole_bytes = self.frames + 1, self.path.stat().st_size

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        if self._stream is None:
            return
        failure = self._close(self._stream)
        if self.frames == 0:
            self.path.unlink()
        if kind is not None:
            return
        if failure is not None:
            raise OSError(failure.errno, os.strerror(failure.errno or 0), str(self.path))
        if self.frames and not self._failed and self._overwrite and self.path.resolve() != self._target:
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
        stream = container.add_stream("libx264", self._rate, _FILE_X264, height=height, width=width, pix_fmt="yuv420p")
        _tag_colours(stream.codec_context)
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
