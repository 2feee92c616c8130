from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from kinetrope.media import VideoWriter
from kinetrope.pipelines import NaViTPreprocessor
from tests.test_docs import blocks

ROOT = Path(__file__).parents[3]
prepare = NaViTPreprocessor()


def write_video(path, levels, fps):
    pytest.importorskip("av")
    with VideoWriter(path, fps=fps) as video:
        video.write(np.array(levels, np.uint8)[:, None, None, None] * np.ones((30, 60, 3), np.uint8))
    return path


def test_a_picture_is_resized_with_lanczos_and_normalised(tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 90, 3), np.uint8))
    picture.save(tmp_path / "a.png")
    resized = torch.tensor(np.array(picture.resize((112, 56), Image.Resampling.LANCZOS)))
    assert_close(prepare(tmp_path / "a.png"), (resized.permute(2, 0, 1) / 255 - 0.5) / 0.5)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "expected"),
    [
        ("L", 51, "png", (51, 51, 51)),
        ("P", (255, 0, 51), "gif", (255, 0, 51)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("CMYK", (255, 0, 0, 0), "tiff", (0, 255, 255)),
        ("I;16", 51 * 257, "png", (51, 51, 51)),
    ],
)
def test_one_pixel_of_each_kind(tmp_path, mode, colour, suffix, expected):
    Image.new(mode, (1, 1), colour).save(path := tmp_path / f"a.{suffix}")
    assert_close(prepare(path), (torch.tensor(expected) / 127.5 - 1)[:, None, None].expand(3, 28, 28))


def test_a_rotated_photograph_is_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (84, 28)).save(tmp_path / "a.jpg", exif=exif)
    assert prepare(tmp_path / "a.jpg").shape == (3, 84, 28)


def test_a_panorama_stays_within_the_cap(tmp_path):
    Image.new("RGB", (20000, 10)).save(tmp_path / "a.png")
    assert NaViTPreprocessor(max_image_tokens=100)(tmp_path / "a.png").shape == (3, 28, 2800)
    assert prepare.target_size(10**7, 1, 4096) == (28 * 4096, 28)


def test_ties_fall_as_upstreams_do():
    assert [prepare.target_size(side, side, 4096) for side in (300, 1024)] == [(280, 280), (1036, 1036)]


def test_frame_indices():
    assert prepare.frame_indices(1, 30) == [0]
    assert prepare.frame_indices(7, 30) == [0, 6]
    assert prepare.frame_indices(75, 30) == [0, 24, 49, 74]
    assert prepare.frame_indices(5, 1) == [0, 1, 2, 4]
    assert len(prepare.frame_indices(10**5, 30)) == 96


@pytest.mark.parametrize(("frames", "taken"), [(1, [0, 0]), (3, [0, 2]), (11, [0, 3, 6, 10])])
def test_an_odd_number_of_frames(tmp_path, frames, taken):
    clip = prepare(write_video(tmp_path / "a.MP4", range(0, 20 * frames, 20), fps=5))
    assert clip.shape == (len(taken), 3, 28, 56)
    assert ((clip.mean((1, 2, 3)) + 1) * 127.5 / 20).round().tolist() == taken


def test_a_video_has_its_own_cap(tmp_path):
    path = write_video(tmp_path / "a.mp4", [0, 0], fps=5)
    assert NaViTPreprocessor(max_video_frame_tokens=1)(path).shape == (2, 3, 28, 28)


def test_the_manuals_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (64, 48)).save("photo.jpg")
    write_video(tmp_path / "clip.mp4", [0, 100], fps=5)
    code = "\n".join(blocks("docs/models/navit.md", "python"))
    names = {}
    exec(code.replace("meta-models/Muse-Glimmer-30B", (ROOT / "tests/golden/navit").as_posix()), names)
    assert names["photo"].shape == (20, 56)
