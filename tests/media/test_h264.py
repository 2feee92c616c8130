import av
import numpy as np
import pytest

from kinetrope.media import h264
from kinetrope.media.h264 import LiveEncoder

COLOURS = np.array([[250, 10, 10], [10, 250, 10], [10, 10, 250], [0, 0, 0], [255, 255, 255]], np.uint8)


def flat(colour):
    return np.broadcast_to(colour, (144, 256, 3))


@pytest.mark.parametrize("gpu", [None, 0], ids=["x264", "nvenc_or_else_x264"])
def test_each_frame_comes_out_at_once_in_its_colours_and_a_key_frame_stands_alone(gpu):
    encoder = LiveEncoder((144, 256), 60, gpu)
    packets = [encoder.encode(flat(colour), key=index in (0, 2)) for index, colour in enumerate(COLOURS)]
    for start in (0, 2):
        assert packets[start][:5] == b"\0\0\0\1\x67"  # where the page reads the profile
        decoder = av.CodecContext.create("h264", "r")
        for packet, colour in zip(packets[start:], COLOURS[start:], strict=True):
            (frame,) = decoder.decode(av.Packet(packet))
            assert np.abs(frame.to_ndarray(format="rgb24").astype(int) - colour).max() <= 4


def test_a_gpu_is_asked_first(monkeypatch):
    opened = []
    monkeypatch.setattr(LiveEncoder, "_open", lambda _, name, options: opened.append((name, options.get("gpu"))) or 1)
    LiveEncoder((144, 256), 60, 3), LiveEncoder((144, 256), 60)
    assert opened == [("h264_nvenc", "3"), ("libx264", None)]


def test_nvenc_knows_our_options():
    """FFmpeg reads them before it looks for a driver."""
    encoder = LiveEncoder((144, 256), 60)

    def fault(**changes):
        try:
            encoder._open("h264_nvenc", h264._NVENC | changes)
        except av.FFmpegError as error:
            return error.errno

    assert fault() != fault(tune="nonsense")
