"""Files are read as a player shows them."""

import io
import struct
import subprocess
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
import tifffile

from kinetrope.media import read_picture, read_video
from kinetrope.pipelines import NaViTPreprocessor


def write(file, frames, times=None, codec="libx264", kind=None, aspect=None):
    """At 30 frames a second, with `times` in thirtieths."""
    with av.open(file, "w", format=kind) as container:
        stream = container.add_stream(codec, 30, height=frames[0].shape[0], width=frames[0].shape[1], pix_fmt="yuv420p")
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file


def grey(*levels):
    return [np.full((32, 48, 3), level, np.uint8) for level in levels]


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_a_screen_recording_gives_two_frames_from_each_second(tmp_path, suffix):
    times = [*range(60), *range(60, 540, 30), 539]
    path = write(str(tmp_path / f"screen.{suffix}"), grey(*(14 * (time // 30) for time in times)), times)
    seconds = [round(frame.mean() / 14) for frame in read_video(path, NaViTPreprocessor().frame_indices)]
    assert seconds == sorted(2 * list(range(18)))
    assert len(list(read_video(path))) == len(times)


ONE = 1 << 16


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((-ONE, 0, 0, ONE), np.fliplr),
        ((ONE, 0, 0, -ONE), np.flipud),
        ((-ONE, 0, 0, -ONE), lambda x: np.rot90(x, 2)),
        ((0, ONE, -ONE, 0), lambda x: np.rot90(x, -1)),  # a phone held upright
        ((0, ONE, ONE, 0), lambda x: x.swapaxes(0, 1)),
    ],
)
def test_mirrors_and_turns(tmp_path, matrix, shown):
    path = tmp_path / "clip.mp4"
    write(str(path), [np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)])
    (stored,), content = read_video(path), bytearray(path.read_bytes())
    struct.pack_into(">iiiii", content, content.index(b"tkhd") + 44, *matrix[:2], 0, *matrix[2:])
    path.write_bytes(content)
    assert np.array_equal(next(read_video(path)), shown(stored))


@pytest.mark.parametrize(("aspect", "width"), [(Fraction(4, 3), 64), (Fraction(1, 2), 24)])
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv"])
def test_pixels_that_are_not_square(tmp_path, aspect, width, suffix):
    path = write(str(tmp_path / f"wide.{suffix}"), grey(*[9] * 9), aspect=aspect)
    assert next(read_video(path)).shape == (32, width, 3)


def seconds_of(path):
    lengths = []
    list(read_video(path, lambda frames, rate: lengths.append(frames / rate) or [0]))
    return lengths[0]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_video_is_as_long_as_a_player_says(tmp_path, suffix):
    paused = write(str(tmp_path / f"paused.{suffix}"), grey(*range(63)), [*range(60), 450, 480, 510])
    assert seconds_of(paused) == pytest.approx(17, abs=0.1)
    with av.open(held := str(tmp_path / f"held.{suffix}"), "w") as container:
        stream = container.add_stream("mpeg4", 30, height=32, width=48)
        packets = [packet for x in grey(*range(60)) for packet in stream.encode(av.VideoFrame.from_ndarray(x))]
        packets[-1].duration = round(16 / packets[-1].time_base)
        container.mux(packets)
    assert seconds_of(held) == pytest.approx(18, abs=0.1)


@pytest.mark.parametrize("start", range(5))
def test_a_hole_is_not_taken_for_a_join(tmp_path, start):
    noise = list(np.random.default_rng(0).integers(256, size=(120, 32, 48, 3), dtype=np.uint8))
    whole = write(io.BytesIO(), noise, kind="mpegts").getvalue()
    packets = len(whole) // 188
    (tmp_path / "holed.ts").write_bytes(
        whole[: 188 * (packets // 4 + 3 * start)] + whole[188 * (packets // 2 + start) :]
    )
    with pytest.raises(ValueError, match="damaged"):
        list(read_video(tmp_path / "holed.ts"))


def test_segments_joined_end_to_end(tmp_path):
    parts = [write(io.BytesIO(), grey(*[level] * 45), kind="mpegts").getvalue() for level in (50, 200)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    frames = read_video(tmp_path / "joined.ts", NaViTPreprocessor().frame_indices)
    assert [round(frame.mean() / 50) for frame in frames] == [1, 1, 1, 4, 4, 4]


@pytest.mark.parametrize("codec", ["mpeg4", "libx264"])
def test_an_avi_that_was_written_to_a_pipe(tmp_path, codec):
    class Pipe:
        write = (file := (tmp_path / "piped.avi").open("wb", buffering=0)).write

    with Pipe.file:
        write(Pipe(), grey(*range(0, 240, 4)), codec=codec, kind="avi")
    frames = read_video(tmp_path / "piped.avi", NaViTPreprocessor().frame_indices)
    assert [frame.mean() for frame in frames] == pytest.approx([0, 4 * 19, 4 * 39, 4 * 59], abs=3)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint8, 255), (np.uint16, 65535), (np.float32, 1)])
def test_white_is_zero(tmp_path, dtype, white):
    tifffile.imwrite(tmp_path / "scan.tif", np.array([[0, white]], dtype), photometric="miniswhite")
    assert read_picture(tmp_path / "scan.tif")[0, :, 0].tolist() == [255, 0]


FILLING = """
import resource, sys, numpy as np
from kinetrope.media import VideoWriter

def film(name):
    with (video := VideoWriter(name)):
        for frames in np.random.default_rng(0).integers(256, size=(40, 1, 32, 48, 3), dtype=np.uint8):
            video.write(frames)
    return video.path.stat().st_size

whole = film("whole.mp4")
for name, size in (("half.mp4", whole // 2), ("index.mp4", whole - 100)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
    try:
        film(name)
    except OSError as error:
        print(error.filename)
"""


def test_a_full_disk_leaves_a_video_that_plays(tmp_path):
    ran = subprocess.run([sys.executable, "-c", FILLING], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert ran.stdout.split() == ["half.mp4", "index.mp4"]
    whole, half, without_index = (list(read_video(tmp_path / f"{name}.mp4")) for name in ("whole", "half", "index"))
    assert 15 <= len(half) < len(without_index) == 39
    assert np.array_equal(half, whole[: len(half)])
