"""Tiny diffusers transformers with random weights, and inputs for them. Importing this skips without diffusers."""

import copy
from functools import cache

import pytest
import torch

import kinetrope

diffusers = pytest.importorskip("diffusers")

BLOCK, ATTENTION, FINAL = "AdaLN and gated residuals", "QK-norm with RoPE", "final AdaLN"
MODELS = ["wan", "flux", "qwen", "h3"]
VARIANTS = [*MODELS, "wan-i2v", "wan-per-token", "qwen-edit"]
BATCH, WORDS, TOKENS = 2, 3, 8

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_WAN = {"in_channels": 2, "out_channels": 2, "text_dim": 5, "freq_dim": 8, "ffn_dim": 20, "rope_max_seq_len": 8}
_JOINT = {"in_channels": 4, "joint_attention_dim": 5, "axes_dims_rope": (4, 6, 6)}
_H3 = {"hidden_size": 24, "ffn_dim": 20, "in_channels": 1, "audio_in_channels": 4, "text_dim": 5, "rope_freq_dim": 2}
_H3_TIME = {"freq_dim": 8, "time_embed_hidden_dim": 6, "time_embed_dim": 10}
_CONFIGS = {
    "wan": ("WanTransformer3DModel", _WAN),
    "wan-i2v": ("WanTransformer3DModel", {**_WAN, "image_dim": 6, "added_kv_proj_dim": 32, "num_layers": 1}),
    "wan-per-token": ("WanTransformer3DModel", {**_WAN, "cross_attn_norm": False, "num_layers": 1}),
    "flux": ("FluxTransformer2DModel", {**_JOINT, "num_single_layers": 1, "pooled_projection_dim": 6}),
    "qwen": ("QwenImageTransformer2DModel", {**_JOINT, "out_channels": 1}),
    "qwen-edit": ("QwenImageTransformer2DModel", {**_JOINT, "out_channels": 1, "zero_cond_t": True}),
    "h3": ("MiniMaxH3Transformer3DModel", {**_H3, **_H3_TIME, "num_refiner_layers": 1}),
}


def build(name, **changes):
    """Each layer has its own eps, large enough for a mix-up to show. bfloat16 holds the weights exactly."""
    cls, config = _CONFIGS[name]
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        model = getattr(diffusers, cls)(**{**_HEADS, **config, **changes})
        for path, parameter in model.named_parameters():
            gain = parameter.dim() == 1 and path.endswith("weight")
            parameter.normal_(mean=float(gain), std=0.2 if parameter.dim() == 1 else parameter[0].numel() ** -0.5)
            parameter.copy_(parameter.bfloat16())
    for place, (path, module) in enumerate(model.named_modules()):
        if hasattr(module, "eps"):
            module.eps = 0.1 if ".attn" in path else 0.02 * (1 + place % 7)
    return model.eval()


@cache
def _patched(name):
    model = build(name)
    kinetrope.patch(model)
    return model


def pair(name):
    """A stock model and a patched one. Copying spares each test the rehearsal."""
    return build(name), copy.deepcopy(_patched(name))


def fallbacks(model):
    return dict(kinetrope.patch(model).fallbacks)


def blocks(model):
    return model.blocks if hasattr(model, "blocks") else model.transformer_blocks


def attention(block):
    return block.attn1 if hasattr(block, "attn1") else block.attn


def inputs(name, dtype=torch.float32):
    generator = torch.Generator().manual_seed(2)

    def normal(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(dtype)

    times = torch.tensor([0.25, 0.125])
    given = {"hidden_states": normal(BATCH, TOKENS, 4), "encoder_hidden_states": normal(BATCH, WORDS, 5)}
    if name.startswith("wan"):
        given |= {"hidden_states": normal(BATCH, 2, 2, 4, 4), "timestep": 8 * times}
        if name == "wan-i2v":
            given["encoder_hidden_states"] = normal(BATCH, 512, 5)
            given["encoder_hidden_states_image"] = normal(BATCH, 3, 6)
        if name == "wan-per-token":
            given["timestep"] = normal(BATCH, TOKENS).float()
    elif name == "flux":
        ids = {"img_ids": 3 * normal(TOKENS, 3).float(), "txt_ids": normal(WORDS, 3).float()}
        given |= {"timestep": times, "pooled_projections": normal(BATCH, 6), **ids}
    elif name.startswith("qwen"):
        shapes = [(1, 2, 3), (1, 1, 2)] if name == "qwen-edit" else [(1, 2, 4)]
        mask = torch.tensor([[1, 1, 1], [1, 0, 0]]) if name == "qwen-edit" else None
        given |= {"timestep": times / 256, "img_shapes": [shapes] * BATCH, "encoder_hidden_states_mask": mask}
    else:
        order = torch.randperm(TOKENS + WORDS + 2, generator=generator)
        video, text, audio = order.split([TOKENS, WORDS, 2])
        given |= {
            "audio_hidden_states": normal(BATCH, 2, 4),
            "timestep": torch.tensor([0.125, 0.875]),
            "timestep_indices": order % 2,
            "token_tags": torch.zeros_like(order).index_fill(0, text, 1).index_fill(0, audio, 2),
            "position_ids": 3 * normal(len(order), 3).float(),
            "video_indices": video,
            "audio_indices": audio,
            "text_indices": text,
        }
    return given


def run(model, given, **options):
    return torch.cat([output.flatten() for output in model(**given, **options, return_dict=False)])


infer = torch.no_grad()(run)


def results(model, given):
    """The output, and a random projection's gradient for the input and for each parameter that gets one."""
    model.zero_grad()
    x = given["hidden_states"].clone().requires_grad_()
    output = run(model, given | {"hidden_states": x})
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(3)).bfloat16()
    (output * direction).mean().backward()
    found = {path: parameter.grad for path, parameter in model.named_parameters() if parameter.grad is not None}
    return {"output": output.detach(), "input": x.grad, **found}
