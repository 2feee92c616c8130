"""RGB frames to H.264: the colours that files and live streams share, and an encoder that holds no frame back."""

from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from av import VideoCodecContext, VideoFrame
    from av.video.reformatter import VideoReformatter

_BT709 = 1
_BITS_A_PIXEL = 0.2  # at most: 11 Mbit/s at 720p and 60 frames a second
_X264 = {"preset": "ultrafast", "tune": "zerolatency", "crf": "21", "threads": "4"}
_NVENC = {"preset": "p1", "tune": "ull", "zerolatency": "1", "delay": "0", "rc": "cbr"}


def to_yuv(pixels: NDArray[np.uint8], number: int, reformatter: "VideoReformatter") -> "VideoFrame":
    from av import VideoFrame

    frame = VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), format="rgb24")
    frame = reformatter.reformat(frame, format="yuv420p", dst_colorspace=_BT709, dst_color_range="MPEG")
    frame.pts = number
    return frame


def tag_colours(codec: "VideoCodecContext") -> None:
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

        frame = to_yuv(pixels, self._frames, self._reformatter)
        frame.pict_type = PictureType.I if key else PictureType.NONE
        self._frames += 1
        return b"".join(map(bytes, self._codec.encode(frame)))

    def _open(self, name: str, options: dict[str, str]) -> "VideoCodecContext":
        import av

        codec: Any = av.CodecContext.create(name, "w")
        (codec.height, codec.width), codec.pix_fmt = self._size, "yuv420p"
        codec.framerate, codec.time_base = self._rate, 1 / self._rate
        tag_colours(codec)
        rate = max(round(_BITS_A_PIXEL * codec.height * codec.width * self._rate), 1_000_000)
        # Nothing is lost on a WebSocket, so no key frame is due. Baseline has no B-frames for a decoder to wait for.
        common = {"profile": "baseline", "bf": "0", "g": str(2**30), "forced-idr": "1"}
        codec.options = {**common, "b": str(rate), "maxrate": str(rate), "bufsize": str(rate // 8), **options}
        codec.open()
        return codec
