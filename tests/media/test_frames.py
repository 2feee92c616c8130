import numpy as np
import pytest

from kinetrope.media import VideoWriter, read_video

av = pytest.importorskip("av")


def write(path, codec="libx264", frames=30, rotation=0, sound=False, **options):
    """Frame i has the level 8i on its left, and noise on its right."""
    pixels = np.random.default_rng(0).integers(0, 256, (frames, 32, 64, 3), np.uint8)
    pixels[:, :, :32] = 8 * np.arange(frames)[:, None, None, None]
    with av.open(path, "w", container_options=options) as container:
        stream = container.add_stream(codec, 10, height=32, width=64, pix_fmt="yuv420p")
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:  # which outlasts the pictures
            audio = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode(None))
        for frame in pixels:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.ts", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")],
)
def test_the_chosen_frames_come(tmp_path, name, codec):
    told = []
    frames = list(read_video(write(tmp_path / name, codec), lambda *facts: told.append(facts) or [0, 7, 7, 29]))
    assert told == [(30, 10)]
    assert [(frame.shape, frame.dtype) for frame in frames] == [((32, 64, 3), np.uint8)] * 4
    assert [round(frame[:, :16].mean() / 8) for frame in frames] == [0, 7, 7, 29]


def test_sound_is_ignored_and_a_name_is_never_a_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "take:1.mp4", sound=True)
    assert len(list(read_video("take:1.mp4"))) == 30


def test_tagged_colours_come_back(tmp_path):
    with VideoWriter(tmp_path / "a.mp4") as video:
        video.write(np.full((1, 32, 32, 3), (30, 200, 60), np.uint8))
    (frame,) = read_video(tmp_path / "a.mp4")
    assert np.abs(frame.astype(int) - (30, 200, 60)).max() <= 3  # the other matrix is off by over 20


def test_a_rotated_video_is_upright(tmp_path):
    (frame,) = read_video(write(tmp_path / "a.mp4", frames=1, rotation=90))
    assert frame.shape == (64, 32, 3)
    assert frame[48:].mean() < 8 < frame[:16].mean()  # anticlockwise, the left goes to the bottom


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_cut_short_is_named(tmp_path, name, options, kept):
    path = write(tmp_path / name, **options)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{name} is damaged"):
        next(read_video(path))


def test_other_files_are_refused(tmp_path):
    write(tmp_path / "real.mp4")
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile real.mp4\n")
    with pytest.raises(ValueError, match=r"list\.mp4 is damaged, cut short or not a video"):
        next(read_video(tmp_path / "list.mp4"))
    with pytest.raises(FileNotFoundError):
        next(read_video(tmp_path / "none.mp4"))
    with pytest.raises(ValueError, match="has 30 frames, so it has no frame 30"):
        next(read_video(tmp_path / "real.mp4", lambda frames, rate: [frames]))


def test_large_frames_are_refused_before_decoding(tmp_path, monkeypatch):
    monkeypatch.setattr("kinetrope.media.reading.MAX_PIXELS", 32 * 64 - 1)
    monkeypatch.setattr("kinetrope.media.reading._time_frames", lambda *_: pytest.fail("decoded"))
    with pytest.raises(ValueError, match=r"a\.mp4 has frames of more than the limit of 2,047 pixels"):
        next(read_video(write(tmp_path / "a.mp4")))
