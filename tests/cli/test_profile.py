"""`profile`, and `--cases` on the commands that take it."""

import json
import re
from pathlib import Path

import pytest
import torch

from kinetrope import ops
from kinetrope.bench import profile
from kinetrope.bench.results import Timing
from kinetrope.bench.tune import plan_sweeps
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.problem import Filler
from kinetrope.verify.recording import Calls, load_cases, record
from tests.integrations.patching import every_diffusers, tiny, tiny_diffusers
from tests.integrations.patching.diffusers_models.test_every_model import LATER
from tests.verify.test_recording import SAMPLE

CPU, QUICK = torch.device("cpu"), ("--device", "cpu", "--no-compile")


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kinetrope.bench.measure.ceilings", lambda *_: None)


def test_a_wan_pipeline_from_its_config_alone(cli, hub, tmp_path):
    tiny_diffusers.build("wan", num_layers=5).save_config("transformer")
    asked = hub(tmp_path)
    ran = cli("profile", "Wan-AI/Wan", "--tokens", 24, "--text-tokens", 5, "--out", "calls.json", *QUICK)
    assert (ran.status, asked) == (0, {("Wan-AI/Wan", None)})
    assert re.search(r"WanTransformerBlock +5 +24 ", ran.out) and "In each forward the ops take" in ran.out
    assert sum(case.count for case in load_cases("calls.json")) == 5 * 9


def test_a_file_that_appears_meanwhile_is_left_alone(cli, monkeypatch):
    tiny_diffusers.build("wan").save_config("model")
    run = profile.run_block
    monkeypatch.setattr(profile, "run_block", lambda *a, **k: Path("calls.json").write_text("theirs") and run(*a, **k))
    ran = cli("profile", "model", "--tokens", 24, "--text-tokens", 5, "--out", "calls.json", *QUICK)
    assert (ran.status, Path("calls.json").read_text()) == (2, "theirs")


def test_a_resumed_total_is_of_this_files_calls_alone(cli):
    for width in (32, 64):
        with record() as calls:
            ops.adaln(torch.ones(1, 3, width))
        calls.save("calls.json")
        ran = cli("bench", "--cases", "calls.json", "--device", "cpu", "--out", "run.json", "--resume")
    totals = ran.out.partition("plain PyTorch\n")[2]
    assert ran.status == 0 and re.findall(r"1×3×(\d+)", totals) == ["64"]


def test_smolvlm(cli):
    tiny.build().config.save_pretrained("model")
    ran = cli("profile", "model", "--tokens", 9, *QUICK)
    assert ran.status == 0 and "Patching " in ran.out
    assert re.search(r"SmolVLMEncoderLayer +1 +9 .*\n *LlamaDecoderLayer +2 +9 ", ran.out)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*tiny_diffusers.VARIANTS, *LATER])
def test_every_known_transformer_has_blocks_to_time(name):
    with torch.device("meta"):
        model = type(built := (every_diffusers if name in LATER else tiny_diffusers).build(name)).from_config(
            built.config
        )
    found, calls = profile.find_blocks(model.eval(), 6, CPU), Calls()
    for blocks in found:
        forms = profile.run_block(blocks, 3, Filler(CPU, torch.float32), calls, False, quant="int8", attention="int8")
        assert forms["stock"].error == 0 and forms["patched"].error < 1e-3 < forms["patched in 8 bits"].error < 0.1
    assert found and any("adaln" in call["op"] for call in calls)


def test_four_forms_side_by_side(cli, monkeypatch):
    tiny_diffusers.build("wan").save_config("model")
    monkeypatch.setattr(torch, "compile", lambda block, **options: lambda **given: 1.5 * block(**given))
    ran = cli(
        "profile",
        "model",
        "--tokens",
        24,
        "--text-tokens",
        5,
        "--quant",
        "int8",
        "--attention",
        "int8",
        "--device",
        "cpu",
    )
    assert ran.status == 0 and re.search(r"stock +stock compiled +patched +patched in 8 bits", ran.out)
    stock, compiled, patched, in_8_bits = map(
        float, re.findall(r"\(([\d.]+)%\)", ran.out.partition("WanTransformerBlock")[2])[:4]
    )
    assert stock == patched == 0 < in_8_bits < 5 < compiled and "Patching in 8 bits " in ran.out
    assert "--attention must be" in cli("profile", "model", "--attention", "fp8").err


@pytest.mark.parametrize(
    ("patched", "words"),
    [
        (70, "saves about 30%"),
        (97, "saves about 3%"),
        (99.5, "less than this measurement's noise"),
        (110, "adds about 10%"),
    ],
)
def test_the_verdict_is_as_ready_with_bad_news(patched, words):
    times = {
        name: profile.Form(Timing(time, time - 1, time + 1), 0) for name, time in (("stock", 100), ("patched", patched))
    }
    assert words in profile.verdict([(profile.Blocks(None, 4, 1), times)])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "gpt2", "n_layer": 1}, "holds no block that patch knows"),
        ({"model_type": "unheard-of", "auto_map": {"AutoConfig": "code.Config"}}, "cannot build"),
        ({"_class_name": "WanModel", "dim": 1536}, "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"),
        ({"_class_name": "WanPipeline"}, "cannot build"),
        ({"_class_name": "WanTransformer3DModel", "num_layers": 10**9}, "num_layers must be at most"),
    ],
)
def test_a_model_that_cannot_be_profiled(cli, config, message):
    Path("config.json").write_text(json.dumps(config))
    ran = cli("profile", ".")
    assert ran.status == 2 and message in ran.err


def test_wans_own_layout_of_two_experts_is_sent_to_its_diffusers_form(cli):
    Path("Wan2.2-T2V-A14B/high_noise_model").mkdir(parents=True)
    Path("Wan2.2-T2V-A14B/high_noise_model/config.json").write_text('{"_class_name": "WanModel"}')
    assert "Wan-AI/Wan2.2-T2V-A14B-Diffusers" in cli("profile", "Wan2.2-T2V-A14B").err


def test_the_commands_take_a_file_of_cases(cli):
    verified = cli("verify", "adaln", "rope", "--cases", SAMPLE, "--device", "cpu", "--json")
    assert verified.status == 0 and {row["dtype"] for row in json.loads(verified.out)["checks"]} == {"float32"}
    timed = cli("bench", "--cases", SAMPLE, "--device", "cpu", "--peers", "eager")
    assert timed.status == 0 and timed.out.splitlines()[-1].startswith("In each forward the ops take")
    assert "recorded/1" in cli("inspect", "adaln", "--cases", SAMPLE).out
    assert plan_sweeps([case.real for case in load_cases(SAMPLE)], TARGETS["sm_90"])
    assert "its own sizes" in cli("tune", "--cases", SAMPLE, "--set", "tokens=1").err
