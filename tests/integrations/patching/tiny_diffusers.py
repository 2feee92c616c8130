"""Tiny diffusers transformers with random weights, and inputs for them. Importing this skips without diffusers."""

import inspect

import pytest
import torch

from kinetrope.verify.accuracy import outputs_of
from tests.integrations.patching.library import quick_patch

diffusers = pytest.importorskip("diffusers")

BLOCK, ATTENTION, FINAL = "AdaLN and gated residuals", "QK-norm with RoPE", "final AdaLN"
FIRST = ["wan", "flux", "qwen", "h3"]
MODELS = [*FIRST, "vace", "animate", "skyreels", "helios", "controlnet", "flux2", "hunyuan", "hunyuan15", "sd3"]
MODELS += ["ltx", "ltx2", "z-image"]
VARIANTS = [*MODELS, "wan-i2v", "wan-per-token", "qwen-edit", "skyreels-forcing", "sd3.5", "ltx2.3", "z-image-omni"]
# One model for each file of recipes. The others run the same code, or differ from one of these in a single step.
ONE_OF_EACH = [*FIRST, "flux2", "hunyuan", "sd3", "ltx2", "z-image"]
BATCH, WORDS, TOKENS = 2, 3, 8

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
_WAN = {"in_channels": 2, "out_channels": 2, "text_dim": 5, "freq_dim": 8, "ffn_dim": 20, "rope_max_seq_len": 8}
_JOINT = {"in_channels": 4, "joint_attention_dim": 5, "axes_dims_rope": (4, 6, 6)}
_H3 = {"hidden_size": 24, "ffn_dim": 20, "in_channels": 1, "audio_in_channels": 4, "text_dim": 5, "rope_freq_dim": 2}
_H3_TIME = {"freq_dim": 8, "time_embed_hidden_dim": 6, "time_embed_dim": 10}
_ANIMATE = {"in_channels": 8, "latent_channels": 2, "image_dim": 6, "inject_face_latents_blocks": 2}
_FACES = {"motion_encoder_size": 8, "motion_encoder_channel_sizes": {"4": 4, "8": 4}, "motion_style_dim": 4}
_FACES |= {"motion_dim": 2, "motion_encoder_dim": 4, "face_encoder_hidden_dim": 4, "face_encoder_num_heads": 2}
_HUNYUAN = {"in_channels": 2, "out_channels": 2, "num_refiner_layers": 1, "text_embed_dim": 5, "patch_size": 2}
_HUNYUAN |= {"rope_axes_dim": (4, 6, 6), "mlp_ratio": 1.0}
_SD3 = {"sample_size": 4, "in_channels": 2, "out_channels": 2, "joint_attention_dim": 5, "pos_embed_max_size": 4}
_SD3 |= {"caption_projection_dim": 32, "pooled_projection_dim": 6}
_LTX = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 5}
_LTX2 = {**_LTX, "audio_in_channels": 4, "audio_out_channels": 4, "audio_num_attention_heads": 2}
_LTX2 |= {"audio_attention_head_dim": 8, "audio_cross_attention_dim": 16}
_LTX23 = dict.fromkeys(
    ("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod", "perturbed_attn"), True
)
_Z = {
    "in_channels": 2,
    "dim": 32,
    "n_layers": 2,
    "n_refiner_layers": 1,
    "n_heads": 2,
    "n_kv_heads": 2,
    "cap_feat_dim": 5,
}
_Z |= {"axes_dims": [4, 6, 6], "axes_lens": [256, 32, 32]}
_CONFIGS = {
    "vace": ("WanVACETransformer3DModel", {**_WAN, "vace_layers": [0, 1], "vace_in_channels": 3}),
    "animate": ("WanAnimateTransformer3DModel", {**_WAN, **_ANIMATE, **_FACES}),
    "skyreels": ("SkyReelsV2Transformer3DModel", _WAN),
    "skyreels-forcing": ("SkyReelsV2Transformer3DModel", {**_WAN, "num_frame_per_block": 2}),
    "helios": ("HeliosTransformer3DModel", {**_WAN, "rope_dim": (4, 6, 6), "is_amplify_history": True}),
    "controlnet": ("FluxControlNetModel", {**_JOINT, "num_single_layers": 1, "pooled_projection_dim": 6}),
    "flux2": ("Flux2Transformer2DModel", {**_JOINT, "num_single_layers": 1, "timestep_guidance_channels": 8}),
    "hunyuan": ("HunyuanVideoTransformer3DModel", {**_HUNYUAN, "num_single_layers": 1, "pooled_projection_dim": 6}),
    "hunyuan15": ("HunyuanVideo15Transformer3DModel", {**_HUNYUAN, "text_embed_2_dim": 3, "image_embed_dim": 6}),
    "sd3": ("SD3Transformer2DModel", _SD3),
    "sd3.5": ("SD3Transformer2DModel", {**_SD3, "qk_norm": "rms_norm", "dual_attention_layers": (0,)}),
    "ltx": ("LTXVideoTransformer3DModel", _LTX),
    "ltx2": ("LTX2VideoTransformer3DModel", _LTX2),
    "ltx2.3": ("LTX2VideoTransformer3DModel", {**_LTX2, **_LTX23, "rope_type": "split"}),
    "z-image": ("ZImageTransformer2DModel", _Z),
    "z-image-omni": ("ZImageTransformer2DModel", _Z),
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
        taken = inspect.signature(cls := getattr(diffusers, cls)).parameters
        model = cls(**{key: value for key, value in (_HEADS | config | changes).items() if key in taken})
        for path, parameter in model.named_parameters():
            gain = parameter.dim() == 1 and path.endswith("weight")
            parameter.normal_(mean=float(gain), std=0.2 if parameter.dim() == 1 else parameter[0].numel() ** -0.5)
            parameter.copy_(parameter.bfloat16())
    for place, (path, module) in enumerate(model.named_modules()):
        if "eps" in vars(module):
            module.eps = 0.1 if ".attn" in path or ".attention." in path or "_attn" in path else 0.02 * (1 + place % 7)
    return model.eval()


def pair(name, **changes):
    """A stock model and a patched one."""
    stock, patched = build(name, **changes), build(name, **changes)
    quick_patch(patched)
    return stock, patched


def thinned(names, kept):
    """As parameters, of which those that are not `kept` are thorough."""
    return [pytest.param(name, marks=() if name in kept else pytest.mark.thorough) for name in names]


def fallbacks(model):
    return dict(quick_patch(model).fallbacks)


def blocks(model):
    return next(getattr(model, name) for name in ("blocks", "transformer_blocks", "layers") if hasattr(model, name))


def attention(block):
    return next(getattr(block, name) for name in ("attn1", "attn", "attention") if hasattr(block, name))


def inputs(name, dtype=torch.float32):
    generator = torch.Generator().manual_seed(2)

    def normal(*shape):
        return torch.randn(shape, generator=generator).bfloat16().to(dtype)

    times = torch.tensor([0.25, 0.125])
    given = {"hidden_states": normal(BATCH, TOKENS, 4), "encoder_hidden_states": normal(BATCH, WORDS, 5)}
    if name not in (*FIRST, "wan-i2v", "wan-per-token", "qwen-edit"):
        return _later_inputs(name, given, times, normal)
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


def _later_inputs(name, given, times, normal):
    video, words = (
        {"hidden_states": normal(BATCH, 2, 2, 4, 4), "timestep": 8 * times},
        torch.tensor([[1, 1, 1], [1, 0, 0]]),
    )
    ids = {"img_ids": 3 * normal(TOKENS, 3).float(), "txt_ids": normal(WORDS, 3).float(), "timestep": times}
    pooled, grid = {"pooled_projections": normal(BATCH, 6)}, {"num_frames": 2, "height": 2, "width": 2}
    if name.startswith("z-image"):
        images, captions = normal(BATCH, 2, 1, 4, 4), [normal(3, 5), normal(40, 5)]
        omni = {
            "cap_feats": [[x, x] for x in captions],
            "image_noise_mask": [[0, 1]] * BATCH,
            "siglip_feats": [None] * BATCH,
        }
        return {"hidden_states": images, "t": times / 256, "cap_feats": captions, **(omni if "omni" in name else {})}
    if name.startswith("ltx2"):
        audio = {"audio_hidden_states": normal(BATCH, 3, 4), "audio_encoder_hidden_states": normal(BATCH, WORDS, 5)}
        times = {"timestep": 8 * times[:, None].expand(-1, TOKENS), "audio_timestep": 8 * times, "sigma": times}
        return given | audio | grid | times | {"audio_num_frames": 3, "encoder_attention_mask": words}
    history = {f"latents_history_{span}": normal(BATCH, 2, 4, 8, 8) for span in ("short", "mid", "long")}
    history |= {f"indices_{key}": torch.arange(4).expand(BATCH, -1) for key in history}
    history["indices_hidden_states"] = torch.full((BATCH, 1), 4)
    return given | {
        "vace": video | {"control_hidden_states": normal(BATCH, 3, 2, 4, 4)},
        "animate": video | {
            "hidden_states": normal(BATCH, 8, 2, 4, 4),
            "pose_hidden_states": normal(BATCH, 2, 1, 4, 4),
            "face_pixel_values": normal(BATCH, 3, 1, 8, 8),
        },
        "skyreels": video,
        "skyreels-forcing": {
            "hidden_states": normal(BATCH, 2, 4, 2, 4),
            "timestep": normal(BATCH, 4).float(),
            "enable_diffusion_forcing": True,
        },
        "helios": video | history | {"hidden_states": normal(BATCH, 2, 1, 8, 8)},
        "controlnet": ids | pooled | {"controlnet_cond": normal(BATCH, TOKENS, 4)},
        "flux2": ids | {"guidance": times / 256, "timestep": times / 256},
        "hunyuan": video | pooled | {"encoder_attention_mask": words, "guidance": times},
        "hunyuan15": video | {
            "timestep": video["timestep"].to(video["hidden_states"].dtype),
            "encoder_attention_mask": words,
            "encoder_hidden_states_2": normal(BATCH, WORDS, 3),
            "encoder_attention_mask_2": words,
            "image_embeds": normal(BATCH, 2, 6),
        },
        "sd3": video | pooled | {"hidden_states": normal(BATCH, 2, 4, 4)},
        "ltx": grid | {"timestep": 8 * times, "encoder_attention_mask": words},
    }[name.removesuffix(".5")]  # fmt: skip


def run(model, given, **options):
    if "cap_feats" in given:
        images = [[x.flip(-1), x] if "image_noise_mask" in given else x for x in given["hidden_states"]]
        given = {key: value for key, value in given.items() if key != "hidden_states"} | {"x": images}
    return torch.cat([output.flatten() for output in outputs_of(model(**given, **options, return_dict=False))])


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
