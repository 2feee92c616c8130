"""Reading chosen frames of a video file."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from kinetrope.media.picture import MAX_PIXELS

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .3gp .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .flv .ogv .wmv".split())

_OPENING = {
    # FFmpeg would also take a playlist, and fetch what it names.
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf",
    # Or opening would decode a frame before its size could be refused.
    "codec_whitelist": "none",
}


def read_video(
    path: str | os.PathLike[str], choose: Callable[[int, float], Sequence[int]] = lambda frames, rate: range(frames)
) -> Iterator[NDArray[np.uint8]]:
    """Frames as upright uint8 RGB `[height, width, 3]`, one at a time and in the video's order.

    `choose` takes the number of frames and the frames per second, and gives the indices wanted. The video is decoded
    twice, first to count: headers and packets also count frames that are never shown. So damage anywhere is found
    before the first frame comes. Frames of more than `MAX_PIXELS` are refused before they are decoded.
    """
    with _opened(path) as (container, stream):
        rate = float(stream.average_rate or stream.guessed_rate or 24)
        frames = _count_frames(container, stream, rate, path)
    wanted = Counter(choose(frames, rate))
    if outside := [index for index in wanted if not 0 <= index < frames]:
        raise ValueError(f"{path} has {frames} frames, so it has no frame {outside[0]}")
    with _opened(path) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            for _ in range(wanted[index]):
                pixels = frame.to_ndarray(format="rgb24").astype(np.uint8, copy=False)
                yield np.rot90(pixels, round(frame.rotation / 90))


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    if find_spec("av") is None:
        raise ImportError(f"reading {path} needs PyAV: pip install av")
    import av

    open(path, "rb").close()  # for the system's own words, if it is missing or a folder
    try:
        with av.open(
            f"file:{os.fspath(path)}", "r", container_options=_OPENING, metadata_errors="replace"
        ) as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise ValueError(f"{path} holds no video that can be decoded")
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_PIXELS:
                raise ValueError(f"{path} has frames of more than the limit of {MAX_PIXELS:,} pixels: scale it down")
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # where the header understates them
            yield container, stream
    except av.FFmpegError as error:
        raise ValueError(f"{path} is damaged, cut short or not a video: {error.strerror}") from error


def _count_frames(container: "InputContainer", stream: "VideoStream", rate: float, path: str | os.PathLike[str]) -> int:
    frames, end = 0, 0.0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        decoded = stream.decode(packet) if packet.stream is stream else []
        if packet.is_corrupt or any(frame.is_corrupt for frame in decoded):
            raise ValueError(f"{path} is damaged or cut short, after {frames} frames")
        frames += len(decoded)
    # Some containers just stop where the file does. Their stated length is only good to a frame or so.
    stated = (container.duration or 0) / 1e6
    if frames == 0 or 0 < end < stated - 0.5 - 1 / rate:
        raise ValueError(f"{path} is damaged or cut short: it has {frames} frames, in {end:.1f} of {stated:.1f} s")
    return frames
