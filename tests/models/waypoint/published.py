"""Checkpoints in the published layout, written out apart from the loader, with the goldens' recipes for weights."""

import math
import zlib

import numpy as np
import torch
import yaml
from safetensors.torch import save_file

REAL = yaml.safe_load("""{
    model_type: waypoint-1.5, n_layers: 24, d_model: 2048, mlp_ratio: 4, n_heads: 32, n_kv_heads: 16, channels: 32,
    patch: [2, 2], conv_kw: {kernel_size: [2, 2], stride: [2, 2]}, height: 16, width: 32, tokens_per_frame: 512,
    local_window: 16, global_window: 128, global_pinned_dilation: 8, global_attn_period: 4, global_attn_offset: -1,
    n_buttons: 256, ctrl_conditioning_period: 3, scheduler_sigmas: [1.0, 0.9, 0.75, 0.3, 0.0],
    base_fps: 15, inference_fps: 60, temporal_compression: 4, n_frames: 512,
    taehv_ae: true, ae_uri: Overworld-Models/taehv1_5, rope_impl: ortho, noise_conditioning: wan,
    value_residual: true, causal: true, ctrl_conditioning: true, ctrl_cond_dropout: 0.0,
    gated_attn: false, moe: false, prompt_conditioning: null
}""")


def waypoint_shapes(config):
    d, channels, patch = config["d_model"], config["channels"], config["patch"]
    hidden, kv = d * config["mlp_ratio"], d // config["n_heads"] * config["n_kv_heads"]
    shapes = {
        "patchify.weight": (d, channels, *patch),
        "unpatchify.weight": (d, channels, *patch),
        "unpatchify.bias": (channels,),
        "out_norm.fc.weight": (2 * d, d),
        "denoise_step_emb.mlp.fc1.weight": (4 * d, 512),
        "denoise_step_emb.mlp.fc2.weight": (d, 4 * d),
        "ctrl_emb.mlp.fc1.weight": (hidden, config["n_buttons"] + 3),
        "ctrl_emb.mlp.fc2.weight": (d, hidden),
        "ctrl_cfg.null_emb": (1, 1, d),
    }
    for i in range(config["n_layers"]):
        layer = {f"attn.{n}_proj.weight": (rows, d) for n, rows in (("q", d), ("k", kv), ("v", kv), ("out", d))}
        layer |= {"attn.v_lamb": (), "dit_mlp.fc1.weight": (hidden, d), "dit_mlp.fc2.weight": (d, hidden)}
        for head in ("attn_cond_head", "mlp_cond_head"):
            layer |= {f"{head}.bias_in": (d,)} | {f"{head}.cond_proj.{j}.weight": (d, d) for j in range(3)}
        if i % config["ctrl_conditioning_period"] == 0:
            layer |= {f"ctrl_mlpfusion.{name}.weight": (d, d) for name in ("fc1_x", "fc1_c", "fc2")}
        shapes |= {f"transformer.blocks.{i}.{name}": shape for name, shape in layer.items()}
    return shapes


def taehv_shapes(latent=32, w=64):
    shapes = {}

    def conv(name, inputs, outputs, side=3, bias=False):
        shapes[f"{name}.weight"] = (outputs, inputs, side, side)
        if bias:
            shapes[f"{name}.bias"] = (outputs,)

    def mems(half, first, c):
        for n in range(first, first + 3):
            for part, inputs in ((0, 2 * c), (2, c), (4, c)):
                conv(f"{half}.{n}.conv.{part}", inputs, c, bias=True)

    conv("encoder.0", 12, w, bias=True)
    for n, steps in ((2, 2), (7, 2), (12, 1)):
        conv(f"encoder.{n}.conv", steps * w, w, side=1)
        conv(f"encoder.{n + 1}", w, w)
        mems("encoder", n + 2, w)
    conv("encoder.17", w, latent, bias=True)
    conv("decoder.1", latent, 4 * w, bias=True)
    for n, c, steps, outputs in ((3, 4 * w, 1, 2 * w), (9, 2 * w, 2, w), (15, w, 2, w)):
        mems("decoder", n, c)
        conv(f"decoder.{n + 4}.conv", c, steps * c, side=1)
        conv(f"decoder.{n + 5}", c, outputs)
    conv("decoder.22", w, 12, bias=True)
    return shapes


def _normal(seed, key, shape):
    return np.random.RandomState(zlib.crc32(f"{seed}:{key}".encode())).standard_normal(shape)


def _rounded(values):
    return torch.tensor(values).float().bfloat16()


def waypoint_weights(config, seed):
    weights = {}
    for name, shape in waypoint_shapes(config).items():
        key = name.replace("attn_cond_head.bias_in", "mlp_cond_head.bias_in")
        if "cond_proj" in name:
            key = f"transformer.blocks.0.{name.split('.', 3)[3]}"
        z = _normal(seed, key, shape)
        if name.endswith("v_lamb"):
            z = 0.5 + 0.25 * z
        elif len(shape) == 1:
            z = 0.5 * z
        elif name == "unpatchify.weight":
            z = z / math.sqrt(shape[0])
        else:
            z = (4 if name.endswith("out_proj.weight") else 1) * z / math.sqrt(math.prod(shape[1:]))
        weights[name] = _rounded(z)
    return weights


def taehv_weights(seed, **sizes):
    weights = {}
    for name, shape in taehv_shapes(**sizes).items():
        z = _normal(seed, name, shape)
        z = 0.1 * z if len(shape) == 1 else z / math.sqrt(math.prod(shape[1:]))
        weights[name] = _rounded({"decoder.22.weight": 0.25 * z, "decoder.22.bias": z + 0.5}.get(name, z))
    return weights


def abs_sum(weights):
    return sum(weight.double().abs().sum() for weight in weights.values()).item()


def write_waypoint(folder, config, weights):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    save_file({name: weight.clone() for name, weight in weights.items()}, folder / "model.safetensors")
    return folder


def write_taehv(folder, weights):
    folder.mkdir(exist_ok=True)
    torch.save(weights, folder / "taehv1_5.pth")
    return folder
