"""Odd names, narrow terminals and many files."""

import io
import shutil
import sys
import weakref
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file

from kinetrope.cli import main
from kinetrope.pipelines import navit


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, golden_root):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(golden_root / "navit", "model")


def test_a_name_that_the_output_cannot_spell_or_should_not_obey(monkeypatch):
    Image.new("RGB", (24, 24)).save(name := "写真\x1b[2J.jpg")
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["encode", "model", name, "--out", "写真.safetensors"])
    assert b"\\u5199\\u771f\\x1b[2J.jpg" in output.buffer.getvalue()


@pytest.mark.parametrize(
    "command",
    [
        "rollout ~models/waypoint --out a.mp4 --steps 1",
        "rollout ~models/waypoint --out a.mp4 --steps 1 --random-weights",
        "generate ~models/llada2 hello",
        "video ~models/wan cat --out a.mp4",
        "encode ~models/muse a.jpg --out a.safetensors",
        "profile ~models/wan",
    ],
)
def test_a_home_that_does_not_exist(cli, command):
    ran = cli(*command.split())
    assert ran.status == 2 and "no folder '~models/" in ran.err


def test_encode_holds_no_more_for_more_files(cli, monkeypatch):
    Image.new("RGB", (24, 24)).save("a.png")
    seen, most, encode = [], [], navit.encode_pixels

    def watched(tensors):
        for x in tensors:
            seen.append(weakref.ref(x))
            most.append(sum(alive() is not None for alive in seen))
            yield x

    monkeypatch.setattr(navit, "BATCH_TOKENS", 8)
    monkeypatch.setattr(navit, "encode_pixels", lambda model, pixels: watched(encode(model, watched(pixels))))
    assert cli("encode", "model", *["a.png"] * 30, "--out", "a.safetensors").status == 0
    assert len(seen) == 60 and max(most) <= 10
    assert len(load_file("a.safetensors")["tokens"]) == 30 * 4
    assert {path.name for path in Path().iterdir()} == {"model", "a.png", "a.safetensors"}
