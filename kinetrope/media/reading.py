"""Reading a picture file, or chosen frames of a video file, as a viewer would show them."""

import os
import struct
import warnings
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer

VIDEO_SUFFIXES = tuple(".mp4 .m4v .mov .3gp .mkv .webm .avi .mpg .mpeg .ts .mts .m2ts .flv .ogv .wmv".split())
MAX_PIXELS = 160_000_000  # under the 179 million at which Pillow refuses
_PHOTOMETRIC, _INVERTED = ExifTags.Base.PhotometricInterpretation, "white is zero"
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_OPENING = {
    # FFmpeg would also take a playlist, and fetch what it names.
    "format_whitelist": "mov,matroska,avi,mpeg,mpegts,flv,ogg,asf",
    # Or opening would decode a frame before its size could be refused.
    "codec_whitelist": "none",
}
_GRID_RATE = 120.0  # at which a video without a steady rate is looked at
_JOINABLE = ("mpegts", "mpeg", "ogg")  # these state no length, and their clocks may start again
_LONGEST_PAUSE = 10.0  # seconds; in such a file, a longer one is a join
_SLACK = 0.5  # seconds; a stated length is no better than this
_UNKNOWN_FRAMES = 2**30  # what the header of an AVI that was written to a pipe claims


def read_picture(
    path: str | os.PathLike[str], *, formats: tuple[str, ...] | None = None, max_pixels: int = MAX_PIXELS
) -> NDArray[np.uint8]:
    """The picture as uint8 RGB `[height, width, 3]`: upright, and on white where it is transparent.

    An animation gives its first frame. A picture of more than `max_pixels` is refused before it is decoded.
    `formats` names those of Pillow's that may be read, by default all.
    """
    with open(path, "rb") as file:
        try:
            picture = _decode(file, formats, max_pixels)
        except UnidentifiedImageError:
            raise ValueError(f"{path} is not a picture that can be read: save it as JPEG, PNG or WebP") from None
        except Image.DecompressionBombError:
            raise ValueError(f"{path} has more than the limit of {max_pixels:,} pixels: scale it down") from None
        except (OSError, ValueError, SyntaxError, RuntimeError) as error:  # each decoder has its own
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
    if picture.mode.startswith(("I", "F")):
        picture = _to_eight_bits(picture, path)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.array(picture.convert("RGB"))


def fit_picture(pixels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    """The largest central part that has the aspect of `size`, (height, width), resized to it with antialiasing."""
    return np.array(ImageOps.fit(Image.fromarray(pixels), size[::-1], Image.Resampling.LANCZOS))


def _decode(file: BinaryIO, formats: tuple[str, ...] | None, max_pixels: int) -> Image.Image:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        picture = Image.open(file, formats=formats)
        if picture.width * picture.height > max_pixels:
            raise Image.DecompressionBombError
        picture.load()
    # Pillow applies a TIFF's WhiteIsZero only up to 8 bits.
    if picture.mode.startswith(("I", "F")) and getattr(picture, "tag_v2", {}).get(_PHOTOMETRIC) == 0:
        picture.info[_INVERTED] = True
    # Not `ImageOps.exif_transpose`, which writes every tag back and so fails on any that a camera mistyped.
    with suppress(SyntaxError, struct.error, KeyError):
        return picture.transpose(_UPRIGHT[picture.getexif()[ExifTags.Base.Orientation]])
    return picture


def _to_eight_bits(grey: Image.Image, path: str | os.PathLike[str]) -> Image.Image:
    """Pillow's own conversion clips at 255 instead of scaling."""
    levels, white = np.asarray(grey, np.float32), 1 if grey.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"{path} has levels outside 0 to {white}, so its white is unknown: save it with 8 or 16 bits")
    if _INVERTED in grey.info:
        levels = white - levels
    if "transparency" in grey.info:
        levels = np.where(levels == grey.info["transparency"], white, levels)
    return Image.fromarray((levels * (255 / white)).round().astype(np.uint8))


def _every_frame(frames: int, rate: float) -> Sequence[int]:
    return range(frames)


def read_video(
    path: str | os.PathLike[str], choose: Callable[[int, float], Sequence[int]] = _every_frame
) -> Iterator[NDArray[np.uint8]]:
    """Frames as a player shows them, uint8 RGB `[height, width, 3]`, one at a time and in the video's order.

    By default each stored frame comes once. `choose` takes the number of frames and the frames per second, and gives
    the indices wanted. To it, a video with unevenly spaced frames has 120 a second: whatever is then on screen.

    The video is decoded twice, first to time its frames: headers and packets also count frames that are never shown.
    So damage anywhere is found before the first frame comes. Frames of more than `MAX_PIXELS` are refused before they
    are decoded.
    """
    with _opened(path) as (container, stream):
        rate = float(stream.average_rate or stream.guessed_rate or 24)
        starts, own_length, length = _time_frames(container, stream, rate, path)
    steady = _steady_rate(starts, own_length, rate)
    on_a_grid = steady is None and choose is not _every_frame
    frames = max(round(length * _GRID_RATE), 1) if on_a_grid else len(starts)
    chosen = choose(frames, _GRID_RATE if on_a_grid else steady or rate)
    if outside := [index for index in chosen if not 0 <= index < frames]:
        raise ValueError(f"{path} has {frames} frames, so it has no frame {outside[0]}")
    wanted = Counter(bisect_right(starts, (index + 0.5) / _GRID_RATE) - 1 if on_a_grid else index for index in chosen)
    with _opened(path) as (container, stream):
        for index, frame in enumerate(container.decode(stream)):
            for _ in range(wanted[index]):
                yield _as_shown(frame, stream, path)


def _as_shown(frame: "VideoFrame", stream: "VideoStream", path: str | os.PathLike[str]) -> NDArray[np.uint8]:
    aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio or 1  # the container's comes first
    width = max(round(frame.width * aspect), 1)
    if width * frame.height > MAX_PIXELS:
        raise ValueError(f"{path} has frames of more than the limit of {MAX_PIXELS:,} pixels: scale it down")
    pixels = frame.to_ndarray(format="rgb24", width=width, height=frame.height).astype(np.uint8, copy=False)
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # A pixel at (x, y) is shown at (a·x + c·y, b·x + d·y).
    (a, b), (c, d) = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _steady_rate(starts: list[float], length: float, stated: float) -> float | None:
    """The frames per second, if each frame is within one frame's time of an even spacing, and the last is not held."""
    if len(starts) < 2 or starts[-1] == 0:
        return stated
    if length > starts[-1] + 2 * starts[-1] / (len(starts) - 1) + _SLACK:
        return None
    for rate in (stated, (len(starts) - 1) / starts[-1]):
        if all(abs(start * rate - index) < 1 for index, start in enumerate(starts)):
            return rate
    return None


@contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[tuple["InputContainer", "VideoStream"]]:
    if find_spec("av") is None:
        raise ImportError(f"reading {path} needs PyAV: pip install av")
    import av

    open(path, "rb").close()  # for the system's own words, if it is missing or a folder
    url = f"file:{os.fspath(path)}"
    try:
        with av.open(url, "r", container_options=_OPENING, metadata_errors="replace") as container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise ValueError(f"{path} holds no video that can be decoded")
            stream = container.streams.video[0]
            if stream.width * stream.height > MAX_PIXELS:
                raise ValueError(f"{path} has frames of more than the limit of {MAX_PIXELS:,} pixels: scale it down")
            stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}  # where the header understates them
            yield container, stream
    except av.FFmpegError as error:
        raise ValueError(f"{path} is damaged, cut short or not a video: {error.strerror}") from error


def _time_frames(
    container: "InputContainer", stream: "VideoStream", rate: float, path: str | os.PathLike[str]
) -> tuple[list[float], float, float]:
    """In seconds after the first frame: when each one appears, when the last one ends, and when the whole file does."""
    joinable, last = container.format.name in _JOINABLE, 1 / rate
    times: list[float] = []
    ends = {True: 0.0, False: 0.0}  # of the video, and of the other streams
    keyframes: list[bool] = []
    breaks: list[int] = []
    for packet in container.demux():
        is_video = packet.stream is stream
        if packet.pts is not None and packet.time_base:
            ends[is_video] = max(ends[is_video], float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if is_video:
            breaks += [len(keyframes)] * packet.is_corrupt
            keyframes.append(packet.is_keyframe)
        decoded = stream.decode(packet) if is_video else []
        if (packet.is_corrupt and not joinable) or any(frame.is_corrupt for frame in decoded):
            raise ValueError(f"{path} is damaged or cut short, after {len(times)} frames")
        for frame in decoded:
            times.append(frame.time if frame.pts is not None else times[-1] + last if times else 0.0)
            last = float(frame.duration * frame.time_base) if frame.duration and frame.time_base else 1 / rate
    # The packets' counters break at a join as they do at a hole, but a joined part begins with a keyframe.
    if holes := [place for place in breaks if not any(keyframes[place + 1 : place + 3])]:
        raise ValueError(f"{path} is damaged or cut short, after {holes[0]} frames")
    end = max(ends.values())  # some containers just stop where the file does
    stated = 0.0 if joinable or stream.frames >= _UNKNOWN_FRAMES else (container.duration or 0) / 1e6
    if not times or 0 < end < stated - _SLACK - 1 / rate:
        raise ValueError(f"{path} is damaged or cut short: it has {len(times)} frames, in {end:.1f} of {stated:.1f} s")
    if joinable:
        gaps = [b - a if 0 < b - a <= _LONGEST_PAUSE else 1 / rate for a, b in pairwise(times)]
    else:
        gaps = [b - a for a, b in pairwise(sorted(times))]  # an AVI's are in the order of decoding
    starts = list(accumulate(gaps, initial=0.0))
    # An MP4's durations are in the order of decoding, so a frame can claim to outlast the file.
    own = max(min(ends[True] - min(times), stated), starts[-1] + (min([last, *gaps]) if stated else last))
    return starts, own, max(own, min(end, stated) - min(times))
