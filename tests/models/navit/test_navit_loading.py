import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from kinetrope.models import NaViT, NaViTConfig
from kinetrope.pipelines import NaViTPreprocessor

TINY = Path(__file__).parents[2] / "golden" / "navit"
CONFIG = json.loads((TINY / "config.json").read_text())


def write(folder, tensors=None, **config):
    (folder / "config.json").write_text(json.dumps({**CONFIG, **config}))
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors")
    return folder


def as_vllm(tensors, tower, layers, output, adapter):
    changes = {
        "patch_embedder.patch_embedding": "conv1_linear",
        "patch_embedder.position_embedding_table.weight": "positional_embedding_vlm",
        "vision_tower.layers": f"vision_tower.{layers}",
        "model.vision_tower": tower,
        "model.vision_adapter": adapter,
        "model.vision_projection": "vision_projection",
        "norm1": "ln_1",
        "norm2": "ln_2",
        "attn.proj": f"attn.{output}",
        "fc1": "c_fc",
        "fc2": "c_proj",
    }
    renamed = {}
    for name, tensor in tensors.items():
        if "vision" not in name or re.search("[kv]_proj", name):
            continue
        if "q_proj" in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{part}_proj")] for part in "qkv"])
        for old, new in {"q_proj": "qkv_proj", **changes}.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    return renamed


@pytest.mark.parametrize(
    "names",
    [
        ("vision_model", "encoder.layers", "out_proj", "vision_model.adapter"),
        ("vision_model", "transformer", "o_proj", "vision_model.adapter"),
        ("vision_encoder", "transformer", "o_proj", "vision_adapter"),
    ],
)
def test_vllms_names(tmp_path, names):
    write(tmp_path, as_vllm(load_file(TINY / "model.safetensors"), *names), model_type="muse_spark")
    got, expected = (NaViT.from_pretrained(folder, projection=True).state_dict() for folder in (tmp_path, TINY))
    assert_close(got, expected, atol=0, rtol=0)


def test_only_the_towers_shards_are_downloaded(tmp_path, monkeypatch):
    tensors, asked = load_file(TINY / "model.safetensors"), set()
    kinds = ("q_proj", "vision_projection", "vision")
    shards = {name: next(kind for kind in kinds if kind in name) if "vision" in name else "text" for name in tensors}
    for kind in kinds:
        save_file({name: tensors[name] for name in tensors if shards[name] == kind}, tmp_path / kind)
    (write(tmp_path) / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))

    def download(name, filename, revision):
        if filename == "model.safetensors":
            raise FileNotFoundError
        asked.add(filename)
        return tmp_path / filename

    monkeypatch.setattr("kinetrope.models.checkpoint._download", download)
    assert_close(NaViT.from_pretrained("owner/muse").state_dict(), NaViT.from_pretrained(TINY).state_dict())
    assert asked == {"config.json", "model.safetensors.index.json", "q_proj", "vision"}
    NaViT.from_pretrained("owner/muse", projection=True)
    assert "vision_projection" in asked and "text" not in asked


def test_a_missing_or_misshapen_tensor_is_named(tmp_path):
    tensors, name = load_file(TINY / "model.safetensors"), "model.vision_tower.layers.2.attn.k_proj.weight"
    for changed in ({**tensors, name: torch.zeros(48, 2)}, {key: tensors[key] for key in tensors if key != name}):
        with pytest.raises(ValueError, match=name):
            NaViT.from_pretrained(write(tmp_path, changed))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "model_type must be one of 'muse_spark', 'muse_glimmer', got 'llama'"),
        ({"projector_hidden_act": "silu"}, "projector_hidden_act"),
        ({"vision_config": [1]}, "vision_config must be a mapping"),
        ({"vision_config": {"hidden_act": "gelu_new"}}, "hidden_act"),
        ({"vision_config": {"rope_parameters": {"rope_type": "yarn"}}}, "rope_type"),
        ({"vision_config": {"patch_size": "14"}}, "patch_size: expected int"),
        ({"vision_config": {"layer_norm_eps": 0}}, "layer_norm_eps: expected float > 0"),
        ({"vision_config": {"hidden_size": 100}}, "hidden_size / num_attention_heads"),
        ({"vision_config": {"layer_types": ["full_attention"]}}, "layer_types must list 50"),
        ({"vision_config": {"layer_types": ["sliding"] * 50}}, "layer_types must be one of"),
    ],
)
def test_bad_configs(tmp_path, change, message):
    with pytest.raises(ValueError, match=f"config.json of .*: {message}"):
        NaViT.from_pretrained(write(tmp_path, **change))


def test_absent_keys_have_each_models_defaults():
    assert NaViTConfig.from_dict({"model_type": "muse_spark"}) == NaViTConfig()
    values = {"model_type": "muse_glimmer", "vision_config": {"rope_parameters": {"rope_theta": 50.0}}}
    assert NaViTConfig.from_dict(values) == NaViTConfig(text_hidden_size=6656, rope_theta=50.0)


def test_processor_files_override_the_defaults(tmp_path):
    config = NaViTPreprocessor.from_pretrained(write(tmp_path)).config
    (tmp_path / "preprocessor_config.json").write_text('{"max_image_tokens": 9}')
    (tmp_path / "video_preprocessor_config.json").write_text('{"fps": 5}')
    assert NaViTPreprocessor.from_pretrained(tmp_path) == NaViTPreprocessor(config, max_image_tokens=9, fps=5)
    (tmp_path / "processor_config.json").write_text('{"video_processor": {"num_frames": 4}}')
    assert NaViTPreprocessor.from_pretrained(tmp_path) == NaViTPreprocessor(config, max_image_tokens=9, num_frames=4)
    for content, message in (('{"video_processor": {"num_frames": 0}}', "num_frames"), ('{"video_processor": 3}', "")):
        (tmp_path / "processor_config.json").write_text(content)
        with pytest.raises(ValueError, match=f"processor settings of .*{message}"):
            NaViTPreprocessor.from_pretrained(tmp_path)


@pytest.mark.slow
def test_the_real_width_equals_transformers(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5.27")
    from transformers.models.muse_spark import modeling_muse_spark as muse

    config = transformers.MuseSparkConfig(vision_config={"num_hidden_layers": 2})
    tower, adapter = muse.MuseSparkVisionModel(config.vision_config).eval(), muse.MuseSparkVisionAdapter(config)
    stock = torch.nn.ModuleDict({"vision_tower": tower, "vision_adapter": adapter}).requires_grad_(False)
    for weight in stock.parameters():
        weight += torch.randn_like(weight) / 4 if weight.dim() == 1 else 0  # biases start at zero
    (tmp_path / "config.json").write_text(config.to_json_string(use_diff=False))
    save_file(stock.state_dict(prefix="model."), tmp_path / "model.safetensors")
    model = NaViT.from_pretrained(tmp_path)

    # Each image spans two windows.
    visions = [torch.randn(3, 34 * 14, 4 * 14), torch.randn(4, 3, 2 * 14, 6 * 14), torch.randn(3, 2 * 14, 46 * 14)]
    pairs = [x.view(-1, 6, *x.shape[-2:]) if x.dim() == 4 else x.repeat(1, 2, 1, 1) for x in visions]
    patches = torch.cat([torch.nn.functional.unfold(x, 14, stride=14).mT.flatten(0, 1) for x in pairs])
    expected = adapter(tower(patches, torch.tensor([[1, 34, 4], [2, 2, 6], [1, 2, 46]])).last_hidden_state)
    assert expected.std() > 0.05
    assert_close(model(visions), expected)
