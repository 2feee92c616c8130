import shutil
import sys

import numpy as np
import pytest

from kinetrope.media import VideoWriter

av = pytest.importorskip("av")

COLOURS = np.array([(220, 30, 30), (30, 220, 30), (30, 30, 220), (0, 0, 0), (255, 255, 255), (128, 128, 128)], np.uint8)
FRAMES = np.broadcast_to(COLOURS[:, None, None], (6, 36, 64, 3))


def play(path):
    with av.open(path) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def assert_shows(path, frames):
    # Limited-range YUV has 220 levels for 256, and both conversions round. The wrong matrix errs by 20.
    np.testing.assert_allclose(play(path).astype(int), frames, atol=4, rtol=0)


def test_frames_come_back_in_order_and_colour(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with VideoWriter("take:1 é.MP4", fps=30) as video:
        video.write(FRAMES[:4])
        video.write(FRAMES[4:])
    (path,) = tmp_path.iterdir()
    assert (path.name, video.frames) == ("take:1 é.MP4", 6)
    assert_shows(path, FRAMES)
    with av.open(path) as container:
        stream = container.streams.video[0]
        assert (stream.frames, stream.average_rate, container.duration) == (6, 30, 200_000)


def test_file_plays_while_it_is_still_open(tmp_path):
    with VideoWriter(tmp_path / "clip.mp4") as video:
        video.write(FRAMES)
        shutil.copy(video.path, tmp_path / "as-if-killed.mp4")
    assert_shows(tmp_path / "as-if-killed.mp4", FRAMES[:-1])


def test_existing_file_is_replaced_only_by_a_finished_one(tmp_path):
    path = tmp_path / "clip.mp4"
    path.write_text("old")
    with pytest.raises(ValueError, match="already exists"):
        VideoWriter(path)
    for partial in ("clip.partial.mp4", "clip.partial2.mp4"):
        with pytest.raises(KeyboardInterrupt), VideoWriter(path, overwrite=True) as video:
            video.write(FRAMES)
            raise KeyboardInterrupt
        assert path.read_text() == "old" and video.path == tmp_path / partial
        assert_shows(video.path, FRAMES)
    with VideoWriter(path, overwrite=True) as video:
        video.write(FRAMES[:2])
    assert video.path == path and len(list(tmp_path.iterdir())) == 3
    assert_shows(path, FRAMES[:2])


def test_file_that_appears_meanwhile_is_kept(tmp_path):
    with VideoWriter(tmp_path / "clip.mp4") as video:
        (tmp_path / "clip.mp4").write_text("another run's")
        video.write(FRAMES)
    assert (tmp_path / "clip.mp4").read_text() == "another run's"
    assert_shows(video.path, FRAMES)


def test_no_frames_leave_no_file(tmp_path):
    with VideoWriter(tmp_path / "a.mp4"), VideoWriter(tmp_path / "b.mp4") as video:
        video.write(FRAMES[:0])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("frames", [FRAMES[0], FRAMES / 255, FRAMES[:, 1:], FRAMES[:, 2:]])
def test_misfit_frames_are_refused(tmp_path, frames):
    with pytest.raises(ValueError, match="frames must"), VideoWriter(tmp_path / "clip.mp4") as video:
        video.write(FRAMES)
        video.write(frames)
    assert_shows(video.path, FRAMES)


def test_what_cannot_be_written_is_refused_up_front(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"must end in \.mp4"):
        VideoWriter(tmp_path / "clip.gif")
    with pytest.raises(ValueError, match="not a folder"):
        VideoWriter(tmp_path / "absent" / "clip.mp4")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match="pip install av"):
        VideoWriter(tmp_path / "clip.mp4")
