import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from kinetrope.media import VideoWriter
from kinetrope.models import NaViT
from kinetrope.pipelines import NaViTPreprocessor, navit

TINY = Path(__file__).parents[1] / "golden" / "navit"
OUT = Path("tokens.safetensors")


@pytest.fixture
def encode(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kinetrope.models.checkpoint._download", lambda *_: pytest.fail("downloaded"))
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 60, 3), np.uint8)).save("a.png")
    return lambda *arguments, model=TINY: cli("encode", model, "--device", "cpu", "--out", OUT, *arguments)


@pytest.mark.parametrize(("budget", "batches"), [(4096, [3]), (18, [2, 1]), (1, [1, 1, 1])])
def test_pictures_and_videos(encode, monkeypatch, budget, batches):
    pytest.importorskip("av")
    with VideoWriter("b.mp4", fps=2) as video:
        video.write(np.random.default_rng(1).integers(0, 256, (5, 24, 24, 3), np.uint8))
    files, forward, seen = ["a.png", "b.mp4", "a.png"], NaViT.forward, []
    expected = NaViT.from_pretrained(TINY)([NaViTPreprocessor.from_pretrained(TINY)(file) for file in files])
    monkeypatch.setattr(navit, "BATCH_TOKENS", budget)
    monkeypatch.setattr(NaViT, "forward", lambda model, batch: seen.append(len(batch)) or forward(model, batch))

    ran = encode(*files)
    assert ran.status == 0 and "Wrote 28 tokens of width 56" in ran.out and "60×24" in ran.out
    saved = load_file(OUT)
    assert_close(saved["tokens"], expected)
    assert saved["counts"].tolist() == [10, 8, 10] and seen == batches
    assert saved["grid_thw"].tolist() == [[1, 4, 10], [2, 4, 4], [1, 4, 10]]
    assert json.loads(safe_open(OUT, "pt").metadata()["files"]) == files


@pytest.mark.parametrize("backend", ["torch"], indirect=True)  # the CPU kernels would compile anew for each dtype
def test_options(encode, backend):
    assert encode("a.png", "--project", "--position-order", "raster", "--max-tokens", 3, "--dtype", "bf16").status == 0
    model = NaViT.from_pretrained(TINY, projection=True, position_order="raster", dtype=torch.bfloat16)
    vision = replace(NaViTPreprocessor.from_pretrained(TINY), max_image_tokens=3)("a.png")
    assert_close(load_file(OUT)["tokens"], model.project(model([vision])))


def test_random_weights_need_only_a_config_and_follow_the_seed(encode):
    shutil.copy(TINY / "config.json", ".")
    results = []
    for seed in (1, 1, 2):
        assert "from random weights" in encode("a.png", "--random-weights", "--seed", seed, "--force", model=".").out
        results.append(OUT.read_bytes())
    assert results[0] == results[1] != results[2]


def test_random_weights_know_the_published_models(encode, monkeypatch):
    name = "meta-models/Muse-Glimmer-30B"
    small = replace(navit._PUBLISHED[name], hidden_size=128, num_hidden_layers=1, projector_hidden_size=8)
    monkeypatch.setitem(navit._PUBLISHED, name, small)
    assert "of width 6656" in encode("a.png", "--random-weights", "--project", model=name.lower()).out
    assert name in encode("a.png", "--random-weights", "--force", model="owner/other").err


def test_nothing_is_replaced_without_force_even_if_it_appears_meanwhile(encode, monkeypatch):
    forward = NaViT.forward
    monkeypatch.setattr(NaViT, "forward", lambda *given: OUT.write_text("mine") and forward(*given))
    for _ in ("meanwhile", "before"):
        ran = encode("a.png")
        assert ran.status == 2 and "--force" in ran.err and OUT.read_text() == "mine"
        assert {path.name for path in Path().iterdir()} == {"a.png", OUT.name}
    assert encode("a.png", "--force").status == 0 and len(load_file(OUT)["tokens"]) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cut.png"], "cut.png is damaged"),
        (["none.png"], "none.png: No such file"),
        (["--out", "a.png", "--force"], "must end in .safetensors"),
        (["--out", "none/a.safetensors"], "cannot write"),
        (["--position-order", "rows"], "'reference', 'raster'"),
        (["--dtype", "fp32,bf16"], "one dtype"),
    ],
)
def test_bad_input_is_named_before_any_weight_is_loaded(encode, monkeypatch, arguments, message):
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:500])
    monkeypatch.setattr(NaViT, "from_pretrained", lambda *_, **__: pytest.fail("loaded"))
    ran = encode("a.png", *arguments)
    assert ran.status == 2 and message in ran.err and not OUT.exists()


def test_every_file_comes_from_the_revision(encode, hub):
    asked = hub(TINY)
    assert encode("a.png", "--revision", "v1", model="owner/model").status == 0
    assert asked == {("owner/model", "v1")}
