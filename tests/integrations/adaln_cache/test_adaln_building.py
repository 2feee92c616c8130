import json
import math
import multiprocessing
import os
import signal
import stat
import weakref
from collections import UserDict

import pytest
import torch
from safetensors.torch import load_file, save_file

from kinetrope.integrations.adaln_cache import AdaLNSchedule, AdaLNSidecar, sidecar as sidecar_module, tables
from tests.integrations.adaln_cache import tiny

WEIGHT = f"{tiny.BLOCK}.weight"
PAIRS = list(tiny.weights().items())


def with_weight(name, value):
    return tiny.weights() | {name: value}


def huge(name):
    return with_weight(name, torch.full_like(tiny.weights()[name], 3e38))


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (tiny.weights(num_layers=3), "blocks.2.adaln_proj.linear.weight is not a weight"),
        (with_weight("norm_out.linear.bias", PAIRS[-1][1]), "came twice"),
        (dict(PAIRS[:-1]), f"the weights lack {tiny.FINAL}.bias"),
        ({}, "the weights lack time_embedder.proj_in.weight and 9 more"),
        (with_weight(WEIGHT, torch.ones(72, 10)), r"must be bfloat16 \[72, 10\], got float32 \[72, 10\]"),
        (with_weight(WEIGHT, torch.ones(10, 72).bfloat16()), r"got bfloat16 \[10, 72\]"),
        (with_weight(WEIGHT, torch.full((72, 10), math.nan).bfloat16()), "holds values that are not finite"),
        (huge("time_embedder.proj_in.weight"), "the time embedder gives values that are not finite"),
        (huge(WEIGHT), f"{tiny.BLOCK} gives values that are not finite"),
    ],
)
def test_bad_weights_are_refused_and_leave_no_file(tmp_path, weights, message):
    with pytest.raises(ValueError, match=message):
        tiny.build(tmp_path / "out", weights)
    assert not list(tmp_path.iterdir())


def test_one_projection_is_held_at_a_time(tmp_path):
    given = []

    class OnDemand(UserDict):
        def __getitem__(self, name):
            assert all(weight() is None for weight in given) or name.endswith("bias")
            tensor = self.data[name].clone()
            if name.endswith("linear.weight"):
                given.append(weakref.ref(tensor))
            return tensor

    tiny.build(tmp_path / "out", OnDemand(PAIRS)).load(OnDemand(PAIRS))
    assert len(given) == 6


def test_rows_past_a_plan_are_zeros(tmp_path):
    stored = load_file(tiny.build(tmp_path / "out").path)
    assert stored.pop("plan_lengths").tolist() == [2, 3, 3]
    assert all(tensor[0, 1].any() and not tensor[0, 2].any() for tensor in stored.values())


def test_the_callers_modes_change_nothing(tmp_path):
    with torch.inference_mode(), torch.autocast("cpu"):
        inside = tiny.build(tmp_path / "inside")
    assert inside.manifest == tiny.build(tmp_path / "outside", dict(tiny.Native().named_parameters())).manifest


def diffusers_shards(folder):
    renamed = {"proj_in": "linear_1", "proj_out": "linear_2", "blocks": "transformer_blocks"}
    folder.mkdir(parents=True)
    index = {}
    for place, (name, tensor) in enumerate(PAIRS):
        name = ".".join(renamed.get(part, part) for part in name.replace(tiny.FINAL, "norm_out.linear").split("."))
        index[name] = f"shard-{place}.safetensors"
        save_file({name: tensor}, folder / index[name])
    index["proj_out.weight"] = "never-opened.safetensors"
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    config = {"num_layers": 2, "hidden_size": 4, "freq_dim": 8, "time_embed_hidden_dim": 6, "time_embed_dim": 10}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_native_and_diffusers_checkpoints_give_the_same_sidecar(tmp_path):
    expected = tiny.build(tmp_path / "expected").manifest
    native, sharded = tiny.checkpoint(tmp_path / "a/FL2VA/transformer"), diffusers_shards(tmp_path / "b/transformer")
    for place, folder in enumerate([native, native.parent, tmp_path / "a", sharded, tmp_path / "b"]):
        sidecar = AdaLNSidecar.build(folder, tmp_path / f"out-{place}", tiny.SCHEDULE)
        assert sidecar.load(sharded).manifest == expected


@pytest.mark.parametrize("name", ["FL2VA/transformer", "FL2VA", "transformer"])
def test_a_mode_of_the_other_variant_is_refused(tmp_path, name):
    for folder in ("FL2VA/transformer", "transformer", "transformer_ref"):
        tiny.checkpoint(tmp_path / folder)
    with pytest.raises(ValueError, match="holds the fl2va variant of the model, but ref2va is needed"):
        AdaLNSidecar.build(tmp_path / name, tmp_path / "out", AdaLNSchedule("ref2va-audio"))
    with pytest.raises(ValueError, match="holds the ref2va variant"):
        AdaLNSidecar.build(tmp_path / "transformer_ref", tmp_path / "out", tiny.SCHEDULE)


def test_shards_are_checked_before_any_work_and_stay_in_the_folder(tmp_path):
    folder = diffusers_shards(tmp_path / "model")
    shard, index = folder / "shard-9.safetensors", folder / "diffusion_pytorch_model.safetensors.index.json"
    shard.rename(tmp_path / shard.name)
    with pytest.raises(FileNotFoundError, match=r"has no shard-9\.safetensors"):
        AdaLNSidecar.build(folder, tmp_path / "out", tiny.SCHEDULE, progress=pytest.fail)
    shard.symlink_to(tmp_path / shard.name)
    assert AdaLNSidecar.build(folder, tmp_path / "linked", tiny.SCHEDULE).path.exists()
    index.write_text(index.read_text().replace("shard-9", "../shard-9"))
    with pytest.raises(ValueError, match="outside the checkpoint's folder"):
        AdaLNSidecar.build(folder, tmp_path / "out", tiny.SCHEDULE)


def test_absurd_sizes_and_devices_are_refused_at_once(tmp_path):
    with pytest.raises(ValueError, match=r"the tables of 50 plans would take [\d,.]+ GiB, and cpu has"):
        AdaLNSidecar.build(
            {}, tmp_path / "out", AdaLNSchedule("t2va"), config={"hidden_size": 2**20, "num_layers": 999}
        )
    with pytest.raises(ValueError, match="must be one of 'cpu', 'cuda', got 'meta'"):
        tiny.build(tmp_path / "out", device="meta")


def test_a_wrong_width_is_refused_before_the_tables_are_allocated(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "empty_results", pytest.fail)
    with pytest.raises(ValueError, match=r"must be bfloat16 \[8\], got bfloat16 \[10\]"):
        tiny.build(tmp_path / "out", tiny.weights(hidden_size=5))


def test_an_adapter_that_changes_during_the_build_is_refused(tmp_path):
    (adapter := tmp_path / "adapter").write_text("first")
    with pytest.raises(ValueError, match="changed during the build"):
        tiny.build(tmp_path / "out", adapter=adapter, progress=lambda name, _: adapter.write_text(name))
    assert list(tmp_path.iterdir()) == [adapter]


@pytest.mark.parametrize("when", ["before", "during"])
def test_nothing_is_overwritten(tmp_path, when):
    out = tmp_path / "out"
    if when == "before":
        out.write_text("mine")
    with pytest.raises(FileExistsError, match="never overwritten"):
        tiny.build(out, progress=pytest.fail if when == "before" else lambda *_: out.write_text("mine"))
    assert out.read_text() == "mine" and list(tmp_path.iterdir()) == [out]


def test_the_file_has_the_usual_permissions(tmp_path):
    (plain := tmp_path / "plain").touch()
    assert stat.S_IMODE(tiny.build(tmp_path / "out").path.stat().st_mode) == stat.S_IMODE(plain.stat().st_mode)


def half_writing(then):
    def write(payload, path, metadata):
        save_file(payload, path, metadata)
        os.truncate(path, path.stat().st_size // 2)
        then()

    return write


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("then", "error"), [(interrupt, KeyboardInterrupt), (lambda: None, ValueError)])
def test_an_interrupted_or_short_write_leaves_nothing(tmp_path, monkeypatch, then, error):
    monkeypatch.setattr(sidecar_module, "save_file", half_writing(then))
    with pytest.raises(error):
        tiny.build(tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("stage", ["computing", "writing"])
def test_a_killed_build_leaves_no_file(tmp_path, stage):
    def kill(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def build():
        torch.set_num_threads(1)  # a forked child has lost its parent's pool
        sidecar_module.save_file = half_writing(kill)
        tiny.build(tmp_path / "out", progress=kill if stage == "computing" else None)

    child = multiprocessing.get_context("fork").Process(target=build, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert [path.suffix for path in tmp_path.iterdir()] == ([] if stage == "computing" else [".tmp"])
    assert tiny.build(tmp_path / "out").schedule == tiny.SCHEDULE
