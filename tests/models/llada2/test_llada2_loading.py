"""Checkpoints, good and bad."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from kinetrope.models import LLaDA2Config
from kinetrope.models.llada2 import config as layout
from kinetrope.pipelines import LLaDA2
from tests.models.llada2 import tiny

CONFIG = json.loads((tiny.CHECKPOINT / "config.json").read_bytes())
TENSORS = load_file(tiny.CHECKPOINT / "model.safetensors")
EXPERT = "model.layers.2.mlp.experts.15."


def write(folder, tensors=TENSORS, **changes):
    """As published: in shards, and naming code to run."""
    config = {**CONFIG, "auto_map": {"AutoModel": "modeling.Model"}, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "modeling.py").write_text("raise SystemExit('remote code ran')")
    shard_of = {name: f"model-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: tensors[name] for name in tensors if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder


@pytest.mark.parametrize("gpu_experts", [None, 5])
def test_shards_by_hub_name(tmp_path, monkeypatch, gpu_experts):
    write(tmp_path)
    asked = set()

    def download(name, filename, revision):
        asked.add((name, revision, filename.rpartition(".")[2]))
        if not (tmp_path / filename).exists():
            raise FileNotFoundError(filename)
        return tmp_path / filename

    monkeypatch.setattr("kinetrope.models.checkpoint._download", download)
    model = LLaDA2.from_pretrained("owner/model", revision="v1", gpu_experts=gpu_experts)
    assert asked == {("owner/model", "v1", "json"), ("owner/model", "v1", "safetensors")}
    assert_close(model(tiny.ids(1, 32)), LLaDA2.from_pretrained(tiny.CHECKPOINT)(tiny.ids(1, 32)), atol=2e-4, rtol=0)


def test_no_layers_experts_are_ever_in_one_place_with_offload():
    stacks = []

    class Stacks(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **kwargs or {})
            if func.__name__.startswith(("empty", "cat", "stack", "_to_copy")) and out.dim() == 3 and not out.is_meta:
                stacks.append(len(out))
            return out

    with Stacks():
        LLaDA2.from_pretrained(tiny.CHECKPOINT, gpu_experts=5)
    assert stacks == [5, 5, 12, 12] * 2


def test_the_routers_bias_keeps_its_precision(tmp_path):
    name, bias = "model.layers.1.mlp.gate.expert_bias", torch.randn(16)
    model = LLaDA2.from_pretrained(write(tmp_path, {**TENSORS, name: bias}), dtype=torch.bfloat16)
    assert model.layers[1].mlp.gate.expert_bias.equal(bias)
    assert model.layers[1].mlp.experts.down_proj.dtype is model.dtype is torch.bfloat16
    assert not any(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "model_type must be one of 'llada2_moe', .*got 'llama'"),
        ({"use_qk_norm": False}, "use_qk_norm must be"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type must be"),
        ({"n_group": 5}, "n_group must cut the 16 experts"),
        ({"topk_group": 5}, "topk_group must be at most 4"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok must be at most 8"),
        ({"num_key_value_heads": 3}, "must divide num_attention_heads, 4"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor must give"),
        ({"head_dim": None, "num_attention_heads": 0}, "num_attention_heads: expected int >= 1"),
        ({"hidden_size": "64"}, "hidden_size: expected int"),
        ({"num_experts": 2**20, "moe_intermediate_size": 2**20}, "would take .* GiB"),
        ({"num_hidden_layers": 4}, "no tensor 'model.layers.3."),
        ({"num_experts": 20}, "no tensor 'model.layers.1.mlp.experts.16.gate_proj.weight'"),
        ({"vocab_size": 97}, r"is \[96, 64\] in the checkpoint, but the config needs \[97, 64\]"),
    ],
)
def test_a_bad_config(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        LLaDA2.from_pretrained(write(tmp_path, **changes))


@pytest.mark.parametrize(
    ("part", "tensor", "message"),
    [
        ("down_proj", torch.zeros(1, 24), r"experts.15.down_proj.weight is \[1, 24\]"),
        ("up_proj", torch.zeros(23, 64), "must have one shape"),
        ("down_proj", torch.zeros(64, 24, dtype=torch.int8), "is torch.int8"),
    ],
)
def test_a_bad_expert(tmp_path, part, tensor, message):
    with pytest.raises(ValueError, match=message):
        LLaDA2.from_pretrained(write(tmp_path, {**TENSORS, f"{EXPERT}{part}.weight": tensor}))


def test_a_shard_cut_short_or_missing_is_found_before_any_weight_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "fetch", lambda tensors, name: pytest.fail(f"{name} was read"))
    shard = write(tmp_path) / "model-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"model-1\.safetensors is cut short"):
        LLaDA2.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model-1\.safetensors"):
        LLaDA2.from_pretrained(tmp_path)


def test_keys_that_may_be_absent_or_moved():
    moved = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0, "partial_rotary_factor": 1.0}}
    config = LLaDA2Config.from_dict({**CONFIG, "head_dim": None, **moved})
    assert (config.head_dim, config._rotary_dim, config.rope_theta) == (16, 16, 5.0)
