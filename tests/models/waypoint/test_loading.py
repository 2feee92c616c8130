"""Configs and checkpoints as they are published, and those that must be refused."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import yaml

from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.waypoint.config import time_stride
from kinetrope.models.waypoint.weights import PublishedWeights
from tests.models.waypoint import published, tiny
from tests.models.waypoint.tiny import assert_equal

LAYER = "transformer.blocks.{}.".format


def without(values, *names):
    return {name: value for name, value in values.items() if name not in names}


def test_the_defaults_are_the_published_720p_config():
    config = WaypointConfig.from_dict(published.REAL | {"optimizer": {"lr": 1e-4}})
    assert config == WaypointConfig() and not config.exact_constants
    assert [i for i in range(24) if config.window(i) == (128, 8)] == [3, 7, 11, 15, 19, 23]
    assert (config.window(0), config.latent_shape, time_stride(config)) == ((16, 1), (32, 32, 64), 1)


def test_absent_keys_mean_what_they_mean_upstream():
    config = WaypointConfig.from_dict(
        without(published.REAL, "n_kv_heads", "patch", "inference_fps", "temporal_compression")
    )
    assert config == replace(WaypointConfig(), n_kv_heads=32, patch=(1, 1), inference_fps=15, temporal_compression=1)
    for key in ("model_type", "value_residual", "taehv_ae", "d_model", "scheduler_sigmas"):
        with pytest.raises(ValueError, match=key):
            WaypointConfig.from_dict(without(published.REAL, key))


@pytest.mark.parametrize(
    "change",
    yaml.safe_load("""[
        model_type: waypoint-1, gated_attn: true, moe: true, prompt_conditioning: cross_attention, rope_impl: axial,
        noise_conditioning: dit_air, value_residual: false, causal: false, ctrl_conditioning: false,
        ctrl_cond_dropout: 0.1, taehv_ae: false, n_heads: 48, n_heads: 4, n_kv_heads: 5, n_layers: 0, d_model: wide,
        tokens_per_frame: 128, global_pinned_dilation: 5, inference_fps: 45, base_fps: 0, patch: 2, patch: [2],
        scheduler_sigmas: [0.0], scheduler_sigmas: [1.0, 0.5], scheduler_sigmas: [0.5, 1.0, 0.0],
        exact_constants: "no", n_layer: 2
    ]"""),
    ids=str,
)
def test_a_config_that_is_not_covered_is_refused_by_name(change):
    with pytest.raises((ValueError, TypeError), match=next(iter(change))):
        WaypointConfig.from_dict(published.REAL, **change)


@pytest.fixture(scope="module")
def weights():
    return published.waypoint_weights(tiny.CONFIG, seed=0)


@pytest.fixture
def load(tmp_path):
    return lambda stored: Waypoint.from_pretrained(published.write_waypoint(tmp_path, tiny.CONFIG, stored)).state_dict()


def respelt(weights):
    """In the newer spelling, with the shared projections stored once."""
    new = {}
    for name, weight in weights.items():
        if found := re.search(r"(attn|mlp)_cond_head.cond_proj.(\d)", name):
            if name.startswith(LAYER(0)):
                new[f"{LAYER(0)}cond_head.cond_proj.{int(found[2]) + 3 * (found[1] == 'mlp')}.weight"] = weight
        elif "fc1_x" in name:
            new[name.replace("fc1_x", "mlp.fc1")] = torch.cat([weight, weights[name.replace("fc1_x", "fc1_c")]], 1)
        elif "fc1_c" not in name:
            name = re.sub("(attn|mlp)_cond_head", "cond_head", name.replace("dit_mlp", "mlp"))
            new[name.replace("fusion.fc2", "fusion.mlp.fc2")] = weight
    new["unpatchify.weight"] = torch.einsum("dcab->cabd", weights["unpatchify.weight"]).flatten(0, 2).contiguous()
    new["unpatchify.bias"] = weights["unpatchify.bias"][:, None].expand(-1, 4).flatten()
    return new


def test_both_spellings_give_one_model_and_the_newer_wins(weights, load):
    new = respelt(weights)
    expected = load(weights)
    assert_equal(load(new | {"transformer.cond_heads.0.bias_in": torch.zeros(3)}), expected)
    stale = {name: -weight for name, weight in weights.items() if not ("cond_proj" in name and LAYER(1) in name)}
    assert_equal(load(stale | new), expected)


def test_the_last_copy_of_a_shared_projection_counts(weights, load):
    first = f"{LAYER(0)}mlp_cond_head.cond_proj.1.weight"
    assert_equal(load(weights | {first: -weights[first]}), load(weights))


def test_the_attention_bias_counts_only_without_the_mlp_one(weights, load):
    attn, mlp = (f"{LAYER(1)}{head}_cond_head.bias_in" for head in ("attn", "mlp"))
    differing = load(weights | {attn: -weights[attn]})
    assert_equal([differing, load(without(weights, mlp))], [load(weights)] * 2)


def test_missing_extra_and_misshapen_tensors_are_named(weights, load):
    lamb, fusion, k = f"{LAYER(1)}attn.v_lamb", f"{LAYER(1)}ctrl_mlpfusion.fc2.weight", f"{LAYER(0)}attn.k_proj.weight"
    for stored, message in [
        (without(weights, lamb), f"lacks {lamb}"),
        (weights | {fusion: torch.zeros(32, 32)}, f"no place for {fusion}"),
        (weights | {k: torch.zeros(32, 32)}, rf"{k} must have shape \[16, 32\], got \[32, 32\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(stored)


def test_hub_names_fetch_only_the_files_needed(tmp_path, monkeypatch):
    folder, asked = tiny.write(tmp_path), []

    def download(name, filename, revision=None):
        asked.append((name, filename, revision))
        return folder / filename

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model = Waypoint.from_pretrained("owner/world", revision="abc", dtype=torch.float16)
    taehv = TAEHV.from_pretrained("owner/ae")
    assert asked == [
        ("owner/world", "config.yaml", "abc"),
        ("owner/world", "model.safetensors", "abc"),
        ("owner/ae", "taehv1_5.pth", None),
    ]
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float16}
    assert not any(weight.requires_grad for weight in (*model.parameters(), *taehv.parameters()))


def write_real_size(folder, **changes):
    """The real names and shapes, with zeros that take no room on disk."""
    config, header, end = published.REAL | changes, {}, 0
    for name, shape in published.waypoint_shapes(config).items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    assert (len(header), end // 2) == (393, 1_860_823_096)
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.mark.parametrize("grid", [{}, {"height": 8, "width": 16, "tokens_per_frame": 128}], ids=["720p", "360p"])
def test_the_real_393_names_and_shapes_fit(grid, tmp_path):
    checkpoint = Checkpoint(write_real_size(tmp_path, **grid))
    config = WaypointConfig.from_dict(checkpoint.config("config.yaml"))
    assert PublishedWeights(checkpoint.tensors(), config).fetch("blocks.23.attn.qkv_proj.weight").shape == (4096, 2048)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
def test_a_real_size_checkpoint_loads_without_a_second_copy(tmp_path):
    script = """if True:
        import re, sys, torch
        from kinetrope.models import Waypoint
        peak = lambda: 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
        before = peak()
        tensors = Waypoint.from_pretrained(sys.argv[1], dtype=torch.bfloat16).state_dict().values()
        print(peak() - before, sum(tensor.nbytes for tensor in tensors), any(tensor.any() for tensor in tensors))
    """
    command = [sys.executable, "-c", script, write_real_size(tmp_path)]
    grown, size, any_random = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert any_random == "False"
    assert int(size) < 2 * 1.24e9  # of 1.28e9 distinct weights, those that make the modulation are dropped
    assert int(grown) < 1.25 * int(size)


def test_taehv_has_the_published_tensors():
    shapes = {name: tuple(tensor.shape) for name, tensor in TAEHV(device="meta").state_dict().items()}
    assert shapes == published.taehv_shapes()
    assert (len(shapes), sum(map(math.prod, shapes.values()))) == (128, 11_372_012)


def test_taehv_keeps_the_last_rows_of_a_longer_grow_and_refuses_other_misfits(tmp_path):
    weights, grow = published.taehv_weights(0, latent=4, w=2), "decoder.7.conv.weight"

    def load(stored):
        return TAEHV.from_pretrained(published.write_taehv(tmp_path, stored), dtype=torch.bfloat16).state_dict()

    assert_equal(load(weights | {grow: torch.cat([-weights[grow], weights[grow]])}), weights)
    for stored, message in [
        (without(weights, "encoder.17.weight"), "lacks encoder.17.weight"),
        (weights | {"decoder.23.weight": torch.zeros(1)}, "no place for decoder.23.weight"),
        (weights | {grow: weights[grow][:4]}, grow),
    ]:
        with pytest.raises(ValueError, match=message):
            load(stored)


def test_importing_the_package_loads_no_model():
    script = "import sys, kinetrope.models as m; assert 'Waypoint' in dir(m) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
