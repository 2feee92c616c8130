"""Against the outputs of TIDE's model and loop, and of diffusers' editing loop."""

import json
from contextlib import suppress
from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

from kinetrope.models import residual
from kinetrope.models.llada2 import transformer
from kinetrope.pipelines import BlockDenoiseConfig, BlockDenoiseLoop, LLaDA2
from kinetrope.pipelines.llada2.loop import Sampler

pytestmark = pytest.mark.golden
CACHES = pytest.mark.parametrize("cache", [True, False], ids=["cached", "uncached"])
COUNTERS = ("cpu_tokens", "gpu_tokens", "cpu_calls", "gpu_calls", "promotions", "demotions")


@pytest.fixture(scope="module")
def golden(golden_root):
    folder = golden_root / "llada2"
    with safe_open(folder / "case.safetensors", "pt") as file:
        runs = json.loads(file.metadata()["settings"])
    window = runs.pop("window")
    return SimpleNamespace(folder=folder, case=load_file(folder / "case.safetensors"), window=window, runs=runs)


def close(actual, expected, atol=1e-4):
    assert_close(actual, expected, atol=atol, rtol=0)


def config_of(settings, cache):
    known = {field.name: settings[field.name] for field in fields(BlockDenoiseConfig) if field.name in settings}
    config = BlockDenoiseConfig(**known, collect_stats=True, prefix_cache=cache)
    # diffusers goes on past a finished block that holds an EOS.
    return replace(config, eos_id=None) if settings["loop"] == "edit" and not config.eos_early_stop else config


class Enough(Exception):
    pass


class Watched:
    """A model that notes what each pass is given, and its confidences."""

    def __init__(self, model, most_passes=None):
        self.model, self.most_passes, self.seen = model, most_passes, {"block_in": [], "refresh": [], "confidence": []}

    def start_generation(self, config, prompt):
        run, size = self.model.start_generation(config, prompt), config.block_length

        def watched(window, refresh):
            if len(self.seen["refresh"]) == self.most_passes:
                raise Enough
            logits = run(window, refresh)
            noted = window[-size:], torch.tensor(int(refresh)), Sampler(config, None)(logits)[1]
            for values, value in zip(self.seen.values(), noted, strict=True):
                values.append(value)
            return logits

        return watched

    def check(self, case, run):
        for name, values in self.seen.items():
            if f"{run}.{name}" in case:
                close(torch.stack(values), case[f"{run}.{name}"][: self.most_passes])


def check_run(golden, run, cache):
    case, settings = golden.case, golden.runs[run]
    model = LLaDA2.from_pretrained(golden.folder, dtype=torch.float32, gpu_experts=settings.get("gpu_expert_budget"))
    watched, config = Watched(model), config_of(settings, cache)
    tokens, records = BlockDenoiseLoop(config, watched, model.offload.take_stats).generate(case[f"{run}.prompt"])

    # Upstream's early stops can leave tokens past gen_length or the EOS.
    expected = case[f"{run}.tokens"].tolist()[: config.gen_length]
    assert tokens == (expected[: expected.index(config.eos_id) + 1] if config.eos_id in expected else expected), run
    watched.check(case, run)
    for name in ("block", "step", "active", "transferred", "edited"):
        found = [getattr(record, name if name in ("block", "step") else f"{name}_tokens") for record in records]
        assert found == case.get(f"{run}.{name}", torch.zeros(len(records))).tolist(), (run, name)
    if f"{run}.counters" in case and not cache:
        counted = [[getattr(record.offload_stats, name) for name in COUNTERS] for record in records]
        assert counted == case[f"{run}.counters"].tolist()


def test_llada2_forward(golden, backend, monkeypatch):
    case, model = golden.case, LLaDA2.from_pretrained(golden.folder, dtype=torch.float32)
    rotated, streams, routed = [], [], []
    for module, name, results in ((transformer, "rope", rotated), (residual, "residual_adaln", streams)):

        def noting(*args, op=getattr(module, name), results=results, **kwargs):  # noqa: B008
            results.append(op(*args, **kwargs))
            return results[-1]

        monkeypatch.setattr(module, name, noting)
    for layer in model.layers[model.config.first_k_dense_replace :]:
        layer.mlp.gate.register_forward_hook(lambda gate, given, out: routed.append((given[0] @ gate.weight.T, *out)))

    close(model(case["window.ids"][None], **golden.window)[0], case["window.logits"], atol=2e-4)
    close(rotated[0][0][0], case["window.q0"])
    close(rotated[0][1][0], case["window.k0"])
    close(torch.cat([h for h, _ in streams[1:-1:2]] + [streams[-1][1]]), case["window.hidden"])
    logits, chosen, shares = map(torch.stack, zip(*routed, strict=True))
    close(logits, case["window.router_logits"], atol=2e-4)
    assert chosen.sort().values.equal(case["window.expert_ids"])
    close(shares.gather(-1, chosen.argsort()), case["window.expert_weights"])


@CACHES
def test_llada2_runs(golden, cache):
    assert golden.runs
    for run in golden.runs:
        check_run(golden, run, cache)


def test_llada2_router_hits(golden):
    runs = [run for run in golden.runs if f"{run}.hits" in golden.case]
    assert runs
    for run in runs:
        model, hits = LLaDA2.from_pretrained(golden.folder, dtype=torch.float32), []
        for layer in model.layers[model.config.first_k_dense_replace :]:
            layer.mlp.gate.register_forward_hook(
                lambda gate, _, out, hits=hits: hits.append(out[0].flatten().bincount(minlength=len(gate.weight)))
            )
        BlockDenoiseLoop(config_of(golden.runs[run], cache=False), model).generate(golden.case[f"{run}.prompt"])
        assert torch.stack(hits).equal(golden.case[f"{run}.hits"].flatten(0, 1))


def test_llada2_first_steps_on_the_kernels(golden, launches):
    def passes(run):  # as far as the second block's first step, which is the first to commit one
        blocks = golden.case[f"{run}.block"]
        return int((blocks == blocks[0]).sum()) + 1

    run = min((run for run in golden.runs if passes(run) <= len(golden.case[f"{run}.block"])), key=passes)
    watched = Watched(LLaDA2.from_pretrained(golden.folder, dtype=torch.float32), passes(run))
    with suppress(Enough):
        BlockDenoiseLoop(config_of(golden.runs[run], cache=True), watched).generate(golden.case[f"{run}.prompt"])
    watched.check(golden.case, run)


@pytest.mark.thorough
@CACHES
def test_llada2_runs_on_the_kernels(golden, launches, cache):
    for run in golden.runs:
        check_run(golden, run, cache)
