import json
import sys
from contextlib import contextmanager

import pytest

from kinetrope.cli.models import adaln_cache
from kinetrope.integrations.adaln_cache import AdaLNSchedule, AdaLNSidecar
from tests.integrations.adaln_cache import tiny


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "diffusers", None)  # neither command needs it
    return tiny.checkpoint(tmp_path / "model")


@pytest.fixture
def build(cli):
    return lambda *more: cli(
        "adaln-cache", "build", "model", "--mode", "t2va", "--out", "out", "--device", "cpu", *more
    )


@pytest.fixture
def check(cli):
    return lambda *arguments: cli("adaln-cache", "check", *arguments, "--device", "cpu")


def lines(ran):
    return {line[:10].strip(): line[11:] for line in ran.out.splitlines()}


def test_build_then_check(build, check):
    built = build()
    assert built.status == 0 and built.out.endswith("Wrote out.\n")
    assert AdaLNSidecar("out").schedule == AdaLNSchedule("t2va")
    ran = check("out", "model")
    said = lines(ran)
    assert ran.status == 0 and said["machine"] == said["adapter"] == said["weights"] == "OK"
    assert said["model"] == "fl2va, 2 layers of width 4" and said["mode"] == "t2va"
    assert said["forwards"] == "50, uniform; in diffusers, num_inference_steps=51"
    assert lines(check("out"))["weights"] == "not checked: name a CHECKPOINT"


def test_an_explicit_schedule_with_an_adapter(build, check, tmp_path):
    (tmp_path / "adapter").write_bytes(b"abc")
    options = "--base-schedule", "0.999, 0.749,0.5,0.25,0", "--flow-shift", 6, "--audio-flow-shift", 2
    assert build(*options, "--adapter", "adapter").status == 0
    assert AdaLNSidecar("out").schedule == AdaLNSchedule("t2va", 4, [0.999, 0.749, 0.5, 0.25, 0], 6, 2)
    assert check("out", "model", "--adapter", "adapter").status == 0
    ran = check("out", "model")
    assert (
        ran.status == 1 and "no adapter file was given" in lines(ran)["adapter"] and "ba7816bf" in lines(ran)["model"]
    )


def test_the_bar_counts_projections(build, monkeypatch):
    shown = []

    @contextmanager
    def progress_bar():
        yield lambda label, total, steps=1: shown.append((label, steps, total))

    monkeypatch.setattr(adaln_cache, "progress_bar", progress_bar)
    build("--steps", 2)
    assert shown == [(name, 1, 3) for name in ("blocks.0.adaln_proj.linear", tiny.BLOCK, tiny.FINAL)]


def test_check_reports_each_misfit(build, check, tmp_path):
    build("--steps", 2)
    tiny.rewrite("out", "foreign", lambda manifest: manifest["math"].update(torch="[red]\x1b[2J"))
    weights = tiny.weights()
    weights[f"{tiny.FINAL}.bias"][0] += 1
    ran = check("foreign", tiny.checkpoint(tmp_path / "tuned", weights))
    assert ran.status == 1 and not ran.err and "\x1b" not in ran.out
    assert lines(ran)["machine"].startswith("NO FIT") and "torch is '[red]" in lines(ran)["machine"]
    assert lines(ran)["weights"] == f"NO FIT: it was built from other weights: {tiny.FINAL}.bias has another digest"
    deeper = tiny.checkpoint(tmp_path / "deeper", tiny.weights(num_layers=3), tiny.CONFIG | {"num_layers": 3})
    assert "num_layers is 2 in the cache and 3 in the model" in lines(check("out", deeper))["weights"]


def test_check_prints_json(build, check, tmp_path):
    build("--steps", 2)
    (tmp_path / "adapter").write_bytes(b"abc")
    ran = check("out", "model", "--adapter", "adapter", "--json")
    said = json.loads(ran.out)
    assert ran.status == 1 and said["manifest"] == AdaLNSidecar("out").manifest
    assert said["checks"]["machine"] == said["checks"]["weights"] == {"fits": True, "cause": None}
    assert not said["checks"]["adapter"]["fits"] and "built without an adapter" in said["checks"]["adapter"]["cause"]
    assert list(json.loads(check("out", "--json").out)["checks"]) == ["machine"]


def refused(ran, message):
    return ran.status == 2 and message in ran.err and ran.err.count("\n") == 1


def test_check_blames_a_bad_checkpoint_and_not_the_sidecar(build, check, tmp_path):
    build("--steps", 2)
    other = tiny.checkpoint(
        tmp_path / "other", {"lm_head.weight": tiny.weights()[f"{tiny.FINAL}.bias"]}, {"num_layers": 2}
    )
    assert refused(check("out", other), "is it MiniMax H3's transformer")
    shard = min((tmp_path / "model").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert refused(check("out", "model"), shard.name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--mode", "i2v"), "mode must be one of 't2va'"),
        (("--steps", 1), "num_steps must be at least 2, got 1"),
        (("--steps", 10**9), "num_steps must be at most 10000"),
        (("--base-schedule", "1;0"), "--base-schedule takes numbers"),
        (("--base-schedule", ""), "must have num_steps + 1 = 2 entries, got 0"),
        (("--base-schedule", "1,0.5,0", "--steps", 3), "must have num_steps + 1 = 4 entries, got 3"),
        (("--flow-shift", "nan"), "flow_shift must be finite"),
        (("--device", "mps"), "there is no device 'mps'"),
        (("--adapter", "absent"), "absent: No such file"),
        (("--out", "model/config.json"), "already exists, and a sidecar is never overwritten"),
        (("--out", "absent/out"), "is not a folder that you can write to"),
    ],
)
def test_bad_options_are_one_line(build, model, tmp_path, options, message):
    assert refused(build(*options), message)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "found no fl2va transformer"),
        ("config.json", "{", "is not valid JSON"),
        ("config.json", json.dumps(tiny.CONFIG | {"hidden_size": "4"}), "hidden_size: expected int"),
        ("config.json", json.dumps(tiny.CONFIG | {"hidden_size": 5}), "its config needs bfloat16 [90, 10]"),
        ("config.json", json.dumps(tiny.CONFIG | {"num_layers": 1}), "and 1 more, but its config has 1 layers"),
        ("config.json", "{}", "is it MiniMax H3's transformer"),
        ("model.safetensors", None, "has no model.safetensors, nor diffusion_pytorch_model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "cut short or is not a safetensors file"),
    ],
)
def test_bad_checkpoints_are_one_line(build, model, tmp_path, name, content, message):
    (model / name).unlink() if content is None else (model / name).write_text(content)
    assert refused(build(), message)
    assert list(tmp_path.iterdir()) == [model]


def test_a_config_saved_on_windows_reads_the_same(build, model):
    text = json.dumps(dict(reversed(tiny.CONFIG.items())), indent=2)
    (model / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    assert build().status == 0 and AdaLNSidecar("out").manifest["architecture"] == tiny.CONFIG


def test_bad_files_to_check_are_one_line(build, check, tmp_path):
    build("--steps", 2)
    (tmp_path / "short").write_bytes((tmp_path / "out").read_bytes()[:-9])
    assert refused(check("short"), "cut short")
    assert refused(check("model/model.safetensors"), "not an AdaLN sidecar")
    assert refused(check("absent"), "absent: No such file")
    assert refused(check("out", "./absent"), "there is no folder")
