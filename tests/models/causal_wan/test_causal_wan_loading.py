import json
import math
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from torch.testing import assert_close

from kinetrope.models import CausalWan, CausalWanConfig
from kinetrope.models.checkpoint import Checkpoint, Tensors
from tests.models.causal_wan import published, tiny

pytestmark = pytest.mark.filterwarnings("error:the config has no use")

SETTINGS = {**tiny.SIZES, "model_type": "t2v"}


@pytest.fixture
def weights():
    return published.random_weights(CausalWanConfig(**SETTINGS))


def test_the_published_names_and_shapes(tmp_path, monkeypatch):
    shapes = {published.PREFIX + name: shape for name, shape in published.shapes(CausalWanConfig()).items()}
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (1317, 16_484_292_448)
    asked = []

    def read(name, share):
        asked.append(name)
        return torch.empty(shapes[name], dtype=torch.bfloat16, device="meta")

    file = SimpleNamespace(shapes=shapes, read=read)
    monkeypatch.setattr(Checkpoint, "tensors", lambda _: Tensors([*shapes, *published.ENCODERS], lambda name: file))
    (tmp_path / "config.json").write_text(json.dumps(published.DROID))
    model = CausalWan.from_pretrained(tmp_path, device="meta", dtype=torch.bfloat16)
    assert sorted(asked) == sorted(shapes)
    assert model.config == CausalWanConfig() and model.config.window == 9
    assert sum(weight.numel() for weight in model.parameters()) == 16_484_292_448


def test_only_the_shards_of_the_model_are_downloaded(tmp_path, weights, monkeypatch):
    published.save(tmp_path, SETTINGS, weights)
    downloaded = set()

    def download(name, filename, revision):
        assert (name, revision) == ("owner/policy", "v1")
        if filename == "model.safetensors":
            raise EntryNotFoundError(filename)
        downloaded.add(filename)
        return tmp_path / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    model = CausalWan.from_pretrained("owner/policy", revision="v1", dtype=torch.bfloat16)
    assert downloaded == {path.name for path in tmp_path.iterdir()}
    assert_close(model.action_encoder.W1.weight, weights["action_encoder.W1.W"][0].T.bfloat16(), atol=0, rtol=0)
    assert {(weight.dtype, weight.requires_grad) for weight in model.parameters()} == {(torch.bfloat16, False)}


def test_sink_size_is_ignored(tmp_path, weights):
    idle = {"sink_size": 2, "num_registers": 8, "max_num_embodiments": 32}
    model = CausalWan.from_pretrained(published.save(tmp_path, SETTINGS | idle, weights))
    assert (model.new_state().rings[0].sink, model.new_state(sink=2).rings[0].sink) == (0, 2)


def test_keys_left_out_have_upstreams_defaults_and_the_head_overrides():
    head = {"action_dim": 7, "hidden_size": 64, "diffusion_model_cfg": {"action_dim": 9}}
    config = CausalWanConfig.from_dict({"model_type": "vla", "action_head_cfg": {"config": head}})
    assert (config.action_dim, config.hidden_size) == (7, 1024)
    assert (config.model_type, config.dim, config.frame_seqlen, config.window) == ("t2v", 2048, 220, 21)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "v2v"}, "config.json of .*: model_type must be one of 'i2v', 't2v', got 'v2v'"),
        ({"model_type": "i2v"}, "has no tensor 'action_head.model.img_emb"),
        ({"num_heads": 3}, "dim / num_heads must be a multiple of 8"),
        ({"num_layers": 10**9}, "num_layers: expected int <= 1024"),
        ({"dim": 65536, "num_heads": 256, "ffn_dim": 2**20, "num_layers": 40}, "the weights would take"),
        ({"patch_size": [2, 2, 2]}, r"patch_size must be \(1, height, width\)"),
        ({"num_state_per_block": 3}, "num_state_per_block must divide"),
        ({"max_chunk_size": 0}, "a window of at least one block"),
        ({"ffn_dim": 40}, r"ffn.0.weight is \[48, 32\] in the checkpoint, but the config needs \[40, 32\]"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, weights, change, message):
    published.save(tmp_path, SETTINGS | change, weights)
    with pytest.raises(ValueError, match=message):
        CausalWan.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("change", "unused"),
    [({"num_layers": 1}, "blocks.1.* and 23 more"), ({"qk_norm": False}, ".*cross_attn.norm_k.* and 4 more")],
)
def test_weights_that_the_config_leaves_out_are_refused(tmp_path, weights, change, unused):
    with pytest.raises(ValueError, match=f"no place for action_head.model.{unused}"):
        CausalWan.from_pretrained(published.save(tmp_path, SETTINGS | change, weights))


def test_another_model_and_a_missing_shard_are_named(tmp_path, weights, golden_root):
    with pytest.raises(ValueError, match="model_type must be one of 'vla'"):
        CausalWan.from_pretrained(golden_root / "navit")
    (published.save(tmp_path, SETTINGS, weights) / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="has no model-00002-of-00003"):
        CausalWan.from_pretrained(tmp_path)
