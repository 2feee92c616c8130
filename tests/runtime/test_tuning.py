import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton

import kinetrope
from kinetrope import ops
from kinetrope.runtime import tuning_file
from kinetrope.runtime.context import targeting
from kinetrope.runtime.launch import recording
from kinetrope.runtime.targets import TARGETS

CARD = replace(TARGETS["sm_89"], gpu="NVIDIA GeForce RTX 4090")
SAMPLE = Path(__file__).parents[1] / "samples" / "tuning-v1.json"
BUILT_IN, TUNED = (4, 128, 32, 3), (2, 64, 64, 2)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("KINETROPE_TUNING", str(tmp_path))
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    return tmp_path / "nvidia-geforce-rtx-4090.json"


def tiles_in_use():
    x, q = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((64, 1536), (1, 4096, 16, 128)))
    with kinetrope.backend("triton"), targeting(CARD), recording() as launches:
        ops.adaln(x)
        ops.attention(q, q, q)
    norm, attention = launches
    return norm.warps, attention.arguments["FORM"].queries, attention.arguments["FORM"].keys, attention.stages


@pytest.mark.filterwarnings("error")
def test_no_file_means_the_built_in_tiles(path):
    assert tiles_in_use() == BUILT_IN


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_tiles_are_preferred(path, encoding):
    path.write_text(SAMPLE.read_text(), encoding=encoding, newline="\r\n")
    assert tiles_in_use() == TUNED


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:60], "line"),
        (lambda text: "", "Expecting value"),
        (lambda text: "[1]", "not a tuning file"),
        (lambda text: "[" * 100_000, "recursion"),
        (lambda text: text.replace('"tiles"', '"other"'), "not a tuning file"),
        (lambda text: text.replace("RTX 4090", "RTX 3090"), "its gpu is 'NVIDIA GeForce RTX 3090'"),
        (lambda text: text.replace('"3.6"', '"3.5"'), "its triton is '3.5', not '3.6'"),
        (lambda text: text.replace('"version": 1', '"version": 3'), "its version is 3"),
    ],
)
def test_a_damaged_or_foreign_file_warns_and_is_ignored(path, damage, cause):
    path.write_text(damage(SAMPLE.read_text()))
    with pytest.warns(UserWarning, match=f"ignoring .*rtx-4090.json: .*{cause}"):
        assert tiles_in_use() == BUILT_IN


@pytest.mark.parametrize("tile", [{"queries": 100}, {"queries": 128, "keys": 128, "stages": 3}, {"warps": "4"}])
def test_a_tile_that_is_malformed_or_would_not_fit_warns(path, tile):
    content = json.loads(SAMPLE.read_text())
    content["tiles"]["dense-attention/16-bit/128-many"].update(tile)
    path.write_text(json.dumps(content))
    with pytest.warns(UserWarning, match="unusable tile for dense-attention"):
        assert tiles_in_use() == (TUNED[0], *BUILT_IN[1:])


def test_the_newest_sample_is_what_is_written_today(path):
    sample = SAMPLE.with_name("tuning-v2.json")
    path.write_text(sample.read_text())
    found = tuning_file.saved(CARD.gpu)
    assert tiles_in_use() == TUNED
    assert found.routes["ring-attention/16-bit/64-many"] == (("varlen", "triton"), {"flash-attn": "no answer in 120 s"})
    path.unlink()
    tuning_file.save(CARD.gpu, found)
    assert json.loads(path.read_text()) == json.loads(sample.read_text())


@pytest.mark.filterwarnings("error")
def test_the_routes_of_version_1_are_kept_under_their_new_names(path):
    content = json.loads(SAMPLE.read_text())
    winners = {"ring-attention/16-bit/64-many": "torch", "varlen-attention/16-bit/96-many": "flash-attn"}
    tiles = content["tiles"] | {f"{key}/route": {"route": name} for key, name in winners.items()}
    path.write_text(json.dumps(content | {"tiles": tiles}))
    for _ in range(2):
        found = tuning_file.saved(CARD.gpu)
        assert [each.fastest_first for each in found.routes.values()] == [("varlen",), ("flash-attn",)]
        assert (list(found.routes), found.tiles) == (list(winners), content["tiles"])
        tuning_file.save(CARD.gpu, tuning_file.Tuning({}, {}))  # and again, once it has been rewritten


@pytest.mark.parametrize("ranking", ["hopper", {"fastest_first": "hopper", "rejected": {}}, {"fastest_first": []}])
def test_a_malformed_ranking_warns(path, ranking):
    content = json.loads(SAMPLE.with_name("tuning-v2.json").read_text())
    path.write_text(json.dumps(content | {"routes": {"some key": ranking}}))
    with pytest.warns(UserWarning, match="ignoring"):
        assert tiles_in_use() == BUILT_IN
