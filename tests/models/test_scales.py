"""Checkpoints with scaled FP8 weights, and with tensors that no model reads."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from kinetrope.models import CausalWan, CausalWanConfig, NaViT, Waypoint
from kinetrope.models.checkpoint import Checkpoint, Share
from kinetrope.pipelines import LLaDA2
from tests.models.causal_wan import published, tiny

FP8 = torch.float8_e4m3fn
MODELS = {"causal-wan": CausalWan, "navit": NaViT, "llada2": LLaDA2, "waypoint": Waypoint}
every_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture
def source(name, golden_root, tmp_path):
    """The golden CausalWan leaves out its largest layers."""
    if name != "causal-wan":
        return golden_root / name
    (folder := tmp_path / "source").mkdir()
    sizes = tiny.SIZES | {"model_type": "t2v"}
    config = {"model_type": "vla", "action_head_cfg": {"config": {"diffusion_model_cfg": sizes}}}
    (folder / "config.json").write_text(json.dumps(config))
    weights = published.random_weights(CausalWanConfig(**sizes))
    save_file({published.PREFIX + name: x for name, x in weights.items()}, folder / "model.safetensors")
    return folder


def marker(**content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def write(source, folder, tensors, **settings):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    if settings and (config := folder / "config.json").exists():
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(tensors, folder / "model.safetensors")
    return folder


def layers(tensors):
    matrices = [name for name, x in tensors.items() if x.dim() == 2 and name.endswith(".weight")]
    return sorted(name.removesuffix(".weight") for name in matrices if "blocks" in name or "layers" in name)


@every_model
@pytest.mark.parametrize("spelling", ["weight_scale", "scale_weight"])
def test_a_scaled_file_gives_the_weights_that_it_stands_for(source, tmp_path, name, spelling):
    plain = load_file(source / "model.safetensors")
    scaled = plain | {"scaled_fp8": torch.zeros(2).to(FP8)}
    for layer in layers(plain):
        weight = plain[f"{layer}.weight"].float()
        scale = weight.abs().max() / 448
        scaled |= {f"{layer}.weight": (weight / scale).to(FP8), f"{layer}.{spelling}": scale}
        scaled[f"{layer}.{spelling.replace('weight', 'input')}"] = torch.tensor(3.0)
        scaled[f"{layer}.comfy_quant"] = marker(format="float8_e4m3fn", full_precision_matrix_mult=True)
        plain[f"{layer}.weight"] = scaled[f"{layer}.weight"].float() * scale
    folders = (
        write(source, tmp_path / "scaled", scaled, quantization_config={"quant_method": "fp8"}),
        write(source, tmp_path / "plain", plain),
    )
    assert_close(*(MODELS[name].from_pretrained(folder).state_dict() for folder in folders), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("spelling", "shape", "block"),
    [
        ("weight_scale", (1,), (130, 300)),
        ("weight_scale", (130,), (1, 300)),
        ("weight_scale", (130, 1), (1, 300)),
        ("weight_scale_inv", (2, 3), (128, 128)),
    ],
)
def test_scales_for_a_tensor_its_rows_or_its_blocks_in_another_shard(tmp_path, spelling, shape, block):
    torch.manual_seed(0)
    values, scale = torch.randn(130, 300).to(FP8), torch.rand(shape).bfloat16()
    save_file({"a.weight": values}, tmp_path / "1")
    save_file({f"a.{spelling}": scale}, tmp_path / "2")
    index = {"weight_map": {"a.weight": "1", f"a.{spelling}": "2"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    grid = scale.float().reshape(len(scale), -1)
    expected = values.float() * grid[torch.arange(130)[:, None] // block[0], torch.arange(300) // block[1]]
    tensors = Checkpoint(tmp_path).tensors()
    assert list(tensors) == ["a.weight"] and torch.equal(tensors["a.weight"], expected)
    assert torch.equal(tensors.read("a.weight", Share(1, 300, 150, 300)), expected[:, 150:])


@pytest.mark.parametrize(
    ("dtype", "beside"),
    [
        (torch.int8, {"weight_scale": torch.tensor(0.5)}),
        (torch.bfloat16, {"weight_scale": torch.tensor(0.5)}),
        (FP8, {"weight_scale": torch.ones(4, 2)}),
        (FP8, {"weight_scale": torch.ones(4, 1, dtype=torch.uint8)}),
        (FP8, {"weight_scale": torch.ones(()), "comfy_quant": marker(format="float8_e4m3fn", convrot=True)}),
        (FP8, {"weight_scale": torch.ones(()), "comfy_quant": marker(format="mxfp8")}),
    ],
    ids=["int8", "wide", "groups", "exponents", "rotated", "mx"],
)
def test_another_kind_of_quantising_is_refused(tmp_path, dtype, beside):
    stored = {"weight": torch.ones(4, 64).to(dtype)} | beside
    save_file({f"a.{part}": x for part, x in stored.items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"a\.weight .*unquantised"):
        Checkpoint(tmp_path).tensors()["a.weight"]


def test_a_layer_that_was_left_unquantised_may_have_a_scale_of_one(tmp_path):
    torch.save({"a.weight": torch.eye(2).bfloat16(), "a.scale_weight": torch.ones(1)}, tmp_path / "model.pt")
    assert_close(Checkpoint(tmp_path).tensors("model.pt")["a.weight"], torch.eye(2).bfloat16())


@every_model
@pytest.mark.parametrize("part", ["weight_zero_point", "lora_magnitude_vector.weight"])
def test_an_unread_tensor_beside_a_weight_is_refused(source, tmp_path, name, part):
    tensors = load_file(source / "model.safetensors")
    layer = [layer for layer in layers(tensors) if "language_model" not in layer][-1]
    tensors[f"{layer}.{part}"] = torch.ones(1)
    with pytest.raises(ValueError, match=f"no place for {layer}.{part}$"):
        MODELS[name].from_pretrained(write(source, tmp_path / "model", tensors))


@pytest.mark.parametrize(("name", "path"), [("llada2", []), ("navit", ["vision_config"])])
def test_layers_that_the_config_leaves_out_are_refused(golden_root, tmp_path, name, path):
    shutil.copytree(golden_root / name, tmp_path, dirs_exist_ok=True)
    config = inner = json.loads((tmp_path / "config.json").read_text())
    for key in path:
        inner = inner[key]
    inner.update(num_hidden_layers=inner["num_hidden_layers"] - 1, layer_types=None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"no place for .*layers.{inner['num_hidden_layers']}"):
        MODELS[name].from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "quark"},
        {"quant_method": "fp8", "weight_block_size": [96, 96]},
        {"quant_method": "fp8", "weight_scale_semantics": "inverse"},
        {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    ],
)
def test_a_config_that_gives_the_scales_another_meaning_is_refused(golden_root, tmp_path, settings):
    folder = write(golden_root / "llada2", tmp_path / "model", {"x": torch.ones(1)}, quantization_config=settings)
    with pytest.raises(ValueError, match="quantization_config"):
        LLaDA2.from_pretrained(folder)
