"""The layout of the published checkpoint, written out without the model's help."""

import json

import torch
from safetensors.torch import save_file

PREFIX = "action_head.model."
ENCODERS = ["action_head.text_encoder.norm.weight", "action_head.image_encoder.model.cls", "action_head.vae.model.conv"]

DROID = {
    "model_type": "vla",
    "action_head_cfg": {
        "config": {
            "action_dim": 32,
            "max_state_dim": 64,
            "num_frame_per_block": 2,
            "hidden_size": 64,
            "decouple_inference_noise": False,
            "video_inference_final_noise": 0.8,
            "diffusion_model_cfg": {
                "_target_": "CausalWanModel",
                "model_type": "i2v",
                "dim": 5120,
                "num_heads": 40,
                "ffn_dim": 13824,
                "num_layers": 40,
                "in_dim": 36,
                "out_dim": 16,
                "frame_seqlen": 880,
                "max_chunk_size": 4,
                "num_action_per_block": 24,
                "num_state_per_block": 1,
            },
        }
    },
}


def shapes(config):
    width, cell, found = config.dim, config.patch_size[1] * config.patch_size[2], {}

    def linear(name, *shape):
        found.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

    def right(name, inputs, outputs):
        found.update({f"{name}.W": (1, inputs, outputs), f"{name}.b": (1, outputs)})

    linear("patch_embedding", width, config.in_dim, *config.patch_size)
    for name, inputs in (("text_embedding", config.text_dim), ("time_embedding", config.freq_dim)):
        linear(f"{name}.0", width, inputs)
        linear(f"{name}.2", width, width)
    linear("time_projection.1", 6 * width, width)
    if image := config.model_type == "i2v":
        for i, shape in ((0, [1280]), (1, [1280, 1280]), (3, [width, 1280]), (4, [width])):
            linear(f"img_emb.proj.{i}", *shape)
    for i, inputs in enumerate((config.action_dim, 2 * width, width), 1):
        right(f"action_encoder.W{i}", inputs, width)
    for name, inputs, outputs in (
        ("state_encoder", config.max_state_dim, width),
        ("action_decoder", width, config.action_dim),
    ):
        right(f"{name}.layer1", inputs, config.hidden_size)
        right(f"{name}.layer2", config.hidden_size, outputs)
    for block in (f"blocks.{i}" for i in range(config.num_layers)):
        found[f"{block}.modulation"] = (1, 6, width)
        for attention, extra in (("self_attn", []), ("cross_attn", ["k_img", "v_img"] * image)):
            for part in (*"qkvo", *extra):
                linear(f"{block}.{attention}.{part}", width, width)
                if part[0] in "qk" and config.qk_norm:
                    found[f"{block}.{attention}.norm_{part}.weight"] = (width,)
        if config.cross_attn_norm:
            linear(f"{block}.norm3", width)
        linear(f"{block}.ffn.0", config.ffn_dim, width)
        linear(f"{block}.ffn.2", width, config.ffn_dim)
    found["head.modulation"] = (1, 2, width)
    linear("head.head", cell * config.out_dim, width)
    return found


def random_weights(config):
    def draw(name, shape):
        if len(shape) == 1 and name.endswith("weight"):
            return 1 + 0.3 * torch.randn(shape)
        return torch.randn(shape) * (shape[1] ** -0.5 if name.endswith(("weight", "W")) else 0.3)

    return {name: draw(name, shape) for name, shape in shapes(config).items()}


def save(folder, settings, weights):
    """Two shards of the model. The index also names a third, of encoders, which is not there."""
    head = {"diffusion_model_cfg": settings}
    (folder / "config.json").write_text(json.dumps({"model_type": "vla", "action_head_cfg": {"config": head}}))
    shard_of = dict.fromkeys(ENCODERS, "model-00003-of-00003.safetensors")
    for i in range(2):
        filename = f"model-0000{i + 1}-of-00003.safetensors"
        held = {PREFIX + name: weights[name] for name in list(weights)[i::2]}
        save_file({**held, ENCODERS[i] + ".more": torch.ones(3)}, folder / filename)
        shard_of.update(dict.fromkeys([*held, ENCODERS[i] + ".more"], filename))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    return folder
