"""Small models and their inputs."""

import torch

from kinetrope.models import CausalWan, CausalWanConfig

SIZES = {
    "dim": 32,
    "num_heads": 2,
    "ffn_dim": 48,
    "num_layers": 2,
    "in_dim": 5,
    "out_dim": 3,
    "frame_seqlen": 6,
    "freq_dim": 8,
    "text_len": 5,
    "text_dim": 7,
    "max_chunk_size": 2,
    "num_frame_per_block": 2,
    "num_action_per_block": 4,
    "num_state_per_block": 2,
    "action_dim": 3,
    "max_state_dim": 5,
    "hidden_size": 9,
}
FRAME = (4, 6)


def model(dtype=torch.float32, **changes):
    """Without the image branch unless asked, since CLIP's fixed sizes are slow to interpret."""
    return CausalWan(CausalWanConfig(**{**SIZES, "model_type": "t2v", **changes}), dtype=dtype)


def prompt(config, batch=1):
    clip_feature = torch.randn(batch, 257, 1280) if config.model_type == "i2v" else None
    return {"context": torch.randn(batch, config.text_len, config.text_dim), "clip_feature": clip_feature}


def video(channels, frames, batch=1):
    return torch.randn(batch, channels, frames, *FRAME) if channels else None


def robot_state(config, batch=1):
    return torch.randn(batch, config.num_state_per_block, config.max_state_dim)


def inputs(config, batch=1, frames=2, acting=True):
    given = {
        "latents": video(config.out_dim, frames, batch),
        "y": video(config.in_dim - config.out_dim, frames, batch),
        "timestep": torch.randint(1000, (batch, frames)),
    }
    if acting:
        given["action"] = torch.randn(batch, config.num_action_per_block, config.action_dim)
        given["timestep_action"] = torch.randint(1000, (batch, config.num_action_per_block))
        given["robot_state"] = robot_state(config, batch)
    return given


def observe(loop, config, context):
    """The arguments of a loop's next step."""
    batch, starts = len(context), loop.starts_episode(context)
    given = {
        "context": context,
        "latents": video(config.out_dim, 1 if starts else config.num_frame_per_block, batch),
        "robot_state": robot_state(config, batch),
    }
    if starts:
        given["clip_feature"] = prompt(config, batch)["clip_feature"]
        given["y"] = video(config.in_dim - config.out_dim, config.window, batch)
    return given
