"""examples/caption.py, and the real SmolVLM-256M that it runs."""

import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import skimage.data
from PIL import ExifTags, Image

import kinetrope
from kinetrope.runtime.launch import recording
from tests.test_docs import blocks

SCRIPT = Path(__file__).parents[2] / "examples" / "caption.py"
CAPTION = "In this image we can see a cat."

example = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def run_example(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def stock():
    model, processor = example.load_model()
    photo = Image.fromarray(skimage.data.chelsea())
    return model, processor, photo, example.caption(model, processor, photo)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backend",
    [pytest.param("torch", marks=pytest.mark.thorough), "cpu", pytest.param("triton", marks=pytest.mark.thorough)],
    indirect=True,
)
def test_the_real_model_captions_the_cat_as_stock_does(stock, backend):
    model, processor, photo, expected = stock
    summary = kinetrope.patch(model)
    try:
        with recording() as launched:
            found = example.caption(model, processor, photo)
    finally:
        kinetrope.unpatch(model)
    assert found == expected == CAPTION
    assert not summary.fallbacks
    kernels = {launch.name for launch in launched}
    families = {"adaln_kernel", "rope_kernel", "attention_kernel", "ring_append_kernel", "packed_shuffle_kernel"}
    on_cpu = {"adaln_rows", "rope_tokens", "activation_rows", "ring_append_streams", "packed_shuffle_cells"}
    on_cpu.add("decode_heads")
    assert kernels >= families if backend == "triton" else kernels == (on_cpu if backend == "cpu" else set())


@pytest.mark.slow
def test_the_script_captions_a_photo_stored_on_its_side(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(skimage.data.chelsea())).save(tmp_path / "cat.png", exif=exif)
    result = run_example(tmp_path / "cat.png", "--backend", "torch")
    assert (result.returncode, result.stdout) == (0, f"{CAPTION}\n"), result.stderr
    assert "Calls sent to the original code: none" in result.stderr


@pytest.mark.parametrize(
    ("name", "problem"),
    [("missing.jpg", "No such file"), ("notes.jpg", "not a picture"), ("cut.jpg", "truncated"), (".", "directory")],
)
def test_a_bad_file_gets_one_line(tmp_path, name, problem):
    (tmp_path / "notes.jpg").write_text("no picture")
    Image.fromarray(skimage.data.chelsea()).save(tmp_path / "cat.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cat.jpg").read_bytes()[:3000])
    result = run_example(tmp_path / name)
    assert (result.returncode, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ") and str(tmp_path / name) in line
    assert problem in line


@pytest.mark.slow
def test_the_manual_shows_the_real_summary(capsys):
    exec("\n".join(blocks("docs/guides/speed-up-a-model.md", "python")), {})
    assert [capsys.readouterr().out] == blocks("docs/guides/speed-up-a-model.md", "text")
