"""Published variants of the models, and what happens with one that is unknown."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from kinetrope.integrations.adaln_cache.layout import Architecture
from kinetrope.models import TAEHV, CausalWan, CausalWanConfig, LLaDA2Config, NaViTConfig, WaypointConfig
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.waypoint.config import config_of
from kinetrope.pipelines import CausalWanLoop, LLaDA2, NaViTPreprocessor
from tests.models.causal_wan import published, tiny as wan
from tests.models.llada2 import tiny as llada2

PREFIX = published.PREFIX


@pytest.mark.parametrize(
    ("name", "parse", "path"),
    [
        ("waypoint/config.yaml", WaypointConfig.from_dict, []),
        ("navit/config.json", NaViTConfig.from_dict, []),
        ("navit/config.json", NaViTConfig.from_dict, ["vision_config"]),
        ("causal-wan/config.json", CausalWanConfig.from_dict, ["action_head_cfg", "config", "diffusion_model_cfg"]),
        ("llada2/config.json", LLaDA2Config.from_dict, []),
        ("adaln-cache/config.json", Architecture.from_config, []),
    ],
)
def test_an_unknown_key_is_refused(golden_root, name, parse, path):
    values = inner = (json.loads if name.endswith("json") else yaml.safe_load)((golden_root / name).read_text())
    for key in path:
        inner = inner[key]
    inner.update(attention_dropout=0.1, _name_or_path="x", learning_rate=1e-4, unset=None)
    parse(values)
    inner["use_new_gate"] = False
    with pytest.raises(ValueError, match="config's 'use_new_gate', which"):
        parse(values)


def test_only_the_published_waypoints_may_have_keys_that_are_unknown(golden_root):
    values = Checkpoint(golden_root / "waypoint").config("config.yaml")

    def named(name):
        return SimpleNamespace(name=name, config=lambda file: values | {"sampler_id": "mine"})

    assert config_of(named("Overworld/Waypoint-1.5-1B")) == WaypointConfig.from_dict(values)
    with pytest.raises(ValueError, match="sampler_id"):
        config_of(named("someone/Waypoint-tuned"))


@pytest.mark.parametrize("name", ["MuseSpark", "MuseGlimmer"])
@pytest.mark.parametrize("only_changes", [True, False])
def test_whatever_transformers_saves_is_known(name, only_changes, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    (tmp_path / "config.json").write_text(getattr(transformers, f"{name}Config")().to_json_string(only_changes))
    assert NaViTPreprocessor.from_pretrained(tmp_path).config.hidden_size == 1536


def test_a_processor_that_normalises_otherwise_is_refused(golden_root, tmp_path):
    shutil.copy(golden_root / "navit" / "config.json", tmp_path)
    (tmp_path / "preprocessor_config.json").write_text('{"image_std": [0.5, 0.5, 0.5], "image_mean": [0.4, 0.4, 0.4]}')
    with pytest.raises(ValueError, match="config's 'image_mean', which"):
        NaViTPreprocessor.from_pretrained(tmp_path)


@pytest.mark.parametrize("quant", [None, "int8"])
def test_merged_experts(tmp_path, quant):
    config, tensors = (
        json.loads((llada2.CHECKPOINT / "config.json").read_text()),
        load_file(llada2.CHECKPOINT / "model.safetensors"),
    )
    for name in [name for name in tensors if ".experts.0." in name]:
        each = [tensors.pop(name.replace("experts.0", f"experts.{e}")) for e in range(config["num_experts"])]
        tensors[name.replace("experts.0", "experts").removesuffix(".weight")] = torch.stack(each)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "llada2_moe_veomni"}))
    save_file(tensors, tmp_path / "model.safetensors")
    merged, apart = (
        LLaDA2.from_pretrained(folder, quant=quant).state_dict() for folder in (tmp_path, llada2.CHECKPOINT)
    )
    assert_close(merged, apart, rtol=0, atol=0)


def test_llada2_2_routes_within_runs_of_tokens():
    router, x = llada2.model(expert_capacity=3, block_size=4).layers[1].mlp.gate, torch.randn(12, 32)
    (chosen, shares), scores = router(x), (x @ router.weight.T).sigmoid()
    merits = (scores + router.expert_bias).tolist()
    for token in range(12):
        run = merits[token // 4 * 4 :][:4]
        kept = sorted(range(8), key=lambda e: -max(row[e] for row in run))[:3]
        best = sorted(sorted(kept, key=lambda e: -merits[token][e])[:2])
        assert chosen[token].tolist() == best
        assert_close(shares[token], 2.5 * scores[token, best] / scores[token, best].sum())


def test_llada2_2_generates_without_its_edit_marks():
    routing = {"expert_capacity": 3, "block_size": 2}
    usual = llada2.generate(llada2.model(torch.float64, **routing))[0][0]
    model = llada2.model(torch.float64, **routing, delete_token_id=usual)
    tokens = llada2.generate(model)[0]
    assert usual not in tokens and tokens == llada2.generate(model, prefix_cache=False)[0]
    with pytest.raises(ValueError, match="multiple of the 2 tokens"):
        llada2.generate(model, block_length=3)
    with pytest.raises(TypeError, match="block_size"):
        llada2.model(expert_capacity=3)


def write_policy(folder, weights, head=(), **changes):
    folder.mkdir()
    config = {**dict(head), "diffusion_model_cfg": {**wan.SIZES, "model_type": "t2v", **changes}}
    (folder / "config.json").write_text(json.dumps({"model_type": "vla", "action_head_cfg": {"config": config}}))
    save_file(weights, folder / "model.safetensors")
    return folder


def policy_weights(**changes):
    return published.random_weights(CausalWanConfig(**{**wan.SIZES, "model_type": "t2v", **changes}))


def under(prefix, weights):
    return {prefix + name: x for name, x in weights.items()}


@pytest.mark.parametrize("layout", ["over wan", "over a policy", "whole"])
@pytest.mark.filterwarnings("error")
def test_a_lora_is_merged(tmp_path, layout):
    base, merged, head = policy_weights(), {}, {"train_architecture": "lora", "lora_rank": 2, "lora_alpha": 6}
    saved = {name: x + 1 for name, x in base.items() if name.startswith(("action_", "state_"))}
    merged = base | saved
    for layer in ("blocks.0.self_attn.q", "blocks.1.ffn.2"):
        down, up = torch.randn(2, base[f"{layer}.weight"].shape[1]), torch.randn(32, 2)
        saved |= {f"{layer}.lora_A.default.weight": down, f"{layer}.lora_B.default.weight": up}
        merged[f"{layer}.weight"] = base[f"{layer}.weight"] + 3 * up @ down
    below = write_policy(tmp_path / "base", under(PREFIX, base))
    if layout == "over wan":
        (below / "model.safetensors").unlink()
        save_file(
            {name: x for name, x in base.items() if name not in saved}, below / "diffusion_pytorch_model.safetensors"
        )
    if layout == "whole":
        saved, below = (
            {name.replace("0.self_attn.q.", "0.self_attn.q.base_layer."): x for name, x in base.items()} | saved,
            None,
        )
    folder = write_policy(tmp_path / "lora", under(f"{PREFIX}base_model.model.", saved), head)
    expected = CausalWan.from_pretrained(write_policy(tmp_path / "merged", under(PREFIX, merged)))
    assert_close(CausalWan.from_pretrained(folder, base=below).state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match="takes no base" if below is None else "only a LoRA.*base="):
        CausalWan.from_pretrained(folder, base=None if below else folder)


def test_the_5b_model_is_i2v_with_y_ignored(tmp_path):
    sizes = {"in_dim": 3, "model_type": "ti2v", "concat_first_frame_latent": False}
    weights = policy_weights(in_dim=3, model_type="i2v")
    model = CausalWan.from_pretrained(write_policy(tmp_path / "whole", under(PREFIX, weights), **sizes))
    loops, context = [CausalWanLoop(model, guidance=1, steps=2) for _ in range(2)], wan.prompt(model.config)["context"]
    seen = wan.observe(loops[0], model.config, context)
    assert_close(loops[0].step(**seen), loops[1].step(**seen | {"y": wan.video(20, 5)}), rtol=0, atol=0)

    lora = {"blocks.0.ffn.0.lora_A.default.weight": torch.ones(1, 32)}
    base = write_policy(tmp_path / "base", {name: x for name, x in weights.items() if "img" not in name})
    with pytest.raises(ValueError, match="no image layers"):
        CausalWan.from_pretrained(write_policy(tmp_path / "lora", under(PREFIX, lora), **sizes), base=base)


@pytest.mark.parametrize(
    ("model_steps", "expected"),
    [
        (None, range(16)),
        (8, [0, 1, 2, 6, 10, 13, 14, 15]),
        (5, [0, 1, 2, 7, 12]),
        ([3, 0], [0, 3]),
        ("dynamic", [0, 1, 6, 11]),
    ],
)
def test_skipped_steps_reuse_the_last_velocities(model_steps, expected):
    model, ran, last = wan.model(), [], []
    loop, full = (CausalWanLoop(model, guidance=1, model_steps=steps) for steps in (model_steps, None))
    seen, times = wan.observe(loop, model.config, wan.prompt(model.config)["context"]), full._timesteps[0].tolist()

    def reuse(_, arguments, velocities):
        if velocities[1] is not None:
            ran.append(times.index(arguments[1].item()))
            if ran[-1] in expected:
                last[:] = velocities[0] + 10, velocities[1]  # so that the video's hardly turns
            return tuple(last)

    model.register_forward_hook(reuse)
    found = loop.step(**seen)
    assert ran == list(expected)
    assert_close(found, full.step(**seen), rtol=0, atol=0)


@pytest.mark.parametrize("model_steps", [4, [1, 2], [0, 16], "fast", True])
def test_bad_model_steps(model_steps):
    with pytest.raises(ValueError, match="model_steps must"):
        CausalWanLoop(wan.model(), guidance=1, model_steps=model_steps)


@pytest.mark.parametrize("file", ["taehv1_5.safetensors", "safetensors/taehv1_5.safetensors", "taew2_1.pth"])
def test_taehv_in_any_of_its_files(tmp_path, file):
    model = TAEHV(width=2, **{"latent_channels": 16, "patch_size": 1} if "taew" in file else {})
    weights = {name: x.contiguous() for name, x in model.state_dict().items()}
    (tmp_path / "safetensors").mkdir()
    (torch.save if file.endswith("pth") else save_file)(weights, tmp_path / file)
    for source in (tmp_path, tmp_path / file):
        assert_close(TAEHV.from_pretrained(source).state_dict(), weights, rtol=0, atol=0)
    assert model.decode(model.encode(torch.rand(1, 5, 3, 16, 32))).shape == (1, 5, 3, 16, 32)


def test_taew2_1_has_the_published_size():
    assert sum(map(torch.numel, TAEHV(latent_channels=16, patch_size=1, device="meta").parameters())) == 11_315_539
