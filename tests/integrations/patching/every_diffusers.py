"""A tiny build of every diffusers transformer, and a forward of it. Importing this skips without diffusers.

Arguments are looked up by parameter name in `_CONFIG` and `_INPUTS`. A model's own entry holds only what differs.
"""

import inspect
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map

from kinetrope.verify.accuracy import outputs_of
from tests.integrations.patching import tiny_diffusers as tiny

diffusers = pytest.importorskip("diffusers")
embeddings = import_module("diffusers.models.embeddings")

BATCH, WORDS, CHANNELS, TEXT, POOLED, HEAD, WIDTH = 2, 3, 4, 12, 6, 16, 32
# In patches, which are 2 × 2 where a model cuts them itself. Rows and columns differ so that a swap shows.
FRAMES, ROWS, COLUMNS = 2, 2, 4
TOKENS = ROWS * COLUMNS


@dataclass
class _Noise:
    """Stands for a seeded tensor, which can only be drawn once the dtype is known."""

    shape: tuple


def _noise(*shape):
    return _Noise(shape)


def _each(names, value):
    return dict.fromkeys(names.split(), value)


_CONFIG = {
    **_each("num_layers num_single_layers num_hidden_layers n_layers nlayers depth dit_depth mmdit_layers", 2),
    **_each("num_mmdit_layers num_single_dit_layers num_visual_blocks", 2),
    **_each("num_refiner_layers n_refiner_layers num_text_blocks num_audio_blocks approximator_layers", 1),
    **_each("num_layerwise_text_blocks num_refiner_text_blocks perceiver_num_layers", 1),
    **_each("num_attention_heads num_heads n_heads nheads dit_heads num_cross_attention_heads", 2),
    **_each("num_key_value_heads num_kv_heads num_key_value_attention_heads audio_num_attention_heads", 2),
    **_each("text_num_attention_heads text_num_key_value_heads", 2),
    **_each("attention_head_dim head_dim cross_attention_head_dim linear_head_dim d_kv audio_attention_head_dim", HEAD),
    **_each("hidden_size dim model_dim d_model dit_dim embed_dim token_dim", WIDTH),
    **_each("cross_attention_dim audio_cross_attention_dim caption_projection_dim", WIDTH),
    **_each("intermediate_size text_intermediate_size moe_intermediate_dim ffn_hidden_size", 48),
    **_each("ffn_dim ff_dim ff_inner_dim d_ff", 48),
    **_each("in_channels out_channels cond_in_channels io_channels latent_channel latent_dim input_dims", CHANNELS),
    **_each("in_visual_dim out_visual_dim in_audio_dim out_audio_dim audio_in_channels audio_out_channels", CHANNELS),
    **_each("text_dim text_embed_dim joint_attention_dim caption_channels cap_feat_dim context_in_dim", TEXT),
    **_each("in_text_dim text_in_dim dit_text_dim llm_features_dim text_encoder_dim cond_token_dim", TEXT),
    **_each("encoder_hidden_size cross_attention_input_dim cross_attention_dim_t5", TEXT),
    **_each("pooled_projection_dim in_text_dim2 text_emb_dim global_cond_dim global_states_input_dim", POOLED),
    **_each("time_embed_dim time_embed_hidden_dim time_dim time_proj_dim time_step_dim freq_dim adaln_dim", 16),
    **_each("timestep_channels timestep_embed_dim timestep_features_dim fourier_embedding_dim condition_dim", 16),
    **_each("adaln_lora_dim approximator_num_channels approximator_hidden_dim", 16),
    **_each("axes_dims axes_dims_rope axes_dim_rope rope_axes_dim rope_dim_list", (4, 6, 6)),
    **_each("sample_size pos_embed_max_size num_embeds_ada_norm multiple_of", 8),
    **_each("vocab_size audio_vocab_size prior_vq_quantizer_codebook_size rope_max_seq_len", 16),
    "sample_height": 2 * ROWS,
    "sample_width": 2 * COLUMNS,
    "axes_lens": (128, 32, 32),
    "norm_num_groups": 2,
}

_IMAGE, _SQUARE = _noise(BATCH, CHANNELS, 2 * ROWS, 2 * COLUMNS), _noise(BATCH, CHANNELS, 8, 8)
_VIDEO = _noise(BATCH, CHANNELS, FRAMES, 2 * ROWS, 2 * COLUMNS)
_FRAMES_FIRST = _noise(BATCH, FRAMES, CHANNELS, 2 * ROWS, 2 * COLUMNS)
_CHANNELS_LAST = _noise(BATCH, FRAMES, 2 * ROWS, 2 * COLUMNS, CHANNELS)
_PACKED, _SOUND = _noise(BATCH, TOKENS, CHANNELS), _noise(BATCH, CHANNELS, TOKENS)
_TEXT, _WIDE_TEXT = _noise(BATCH, WORDS, TEXT), _noise(BATCH, WORDS, WIDTH)
_TIMES, _FRAME_TIMES = torch.tensor([0.25, 0.125]), torch.tensor([[1.0, 4.0], [2.0, 3.0]])
_PADDED = torch.tensor([[True, True, True], [True, False, False]])
_UNPADDED = torch.ones(BATCH, TOKENS, dtype=torch.bool)
_GRID = [torch.arange(size) for size in (FRAMES, ROWS, COLUMNS)]

# A function stands for what it returns for the model.
_INPUTS = {
    **_each("encoder_hidden_states encoder_hidden_states_t5 text_bth", _TEXT),
    **_each("timestep timesteps decoder_noise_time bb_ca_time local_latents_time", _TIMES),
    **_each("encoder_attention_mask encoder_hidden_states_mask encoder_mask", _PADDED),
    **_each("text_embedding_mask text_embedding_mask_t5", _PADDED),
    **_each("pooled_projections pooled_embeds global_hidden_states", _noise(BATCH, POOLED)),
    **_each("original_size target_size crop_coords", torch.tensor([[4.0, 8.0], [2.0, 6.0]])),
    "hidden_states": lambda model: _VIDEO if "3D" in type(model).__name__ else _IMAGE,
    "img_ids": lambda _: diffusers.ChromaPipeline._prepare_latent_image_ids(BATCH, ROWS, COLUMNS, "cpu", torch.float32),
    "txt_ids": torch.zeros(WORDS, 3),
    "img_shapes": [[(1, ROWS, COLUMNS)]] * BATCH,
    "visual_rope_pos": _GRID,
    "text_rope_pos": torch.arange(WORDS),
    "return_dict": False,
}


def _library(path):
    """Imported late, as most tests need few of the pipelines."""
    return import_module(f"diffusers.{path}")


def _allegro_rope(model):
    pipeline = SimpleNamespace(transformer=model, vae_scale_factor_spatial=1)
    prepare = diffusers.AllegroPipeline._prepare_rotary_positional_embeddings
    return prepare(pipeline, BATCH, 2 * ROWS, 2 * COLUMNS, FRAMES, "cpu")


def _cogvideo_rope(_):
    return embeddings.get_3d_rotary_pos_embed(HEAD, ((0, 0), (ROWS, COLUMNS)), (ROWS, COLUMNS), FRAMES)


def _cosmos3_positions(_):
    pipeline = _library("pipelines.cosmos.pipeline_cosmos3_omni")
    text, offset = pipeline.get_3d_mrope_ids_text_tokens(WORDS, 0)
    video, _ = pipeline.get_3d_mrope_ids_vae_tokens(FRAMES, ROWS, COLUMNS, offset)
    return torch.cat([text, video], dim=1)


def _flux3_ids(place, _):
    return _library("modular_pipelines.flux3.before_denoise")._prepare_image_ids(ROWS, COLUMNS, 0.5, place)


def _flux3_text_ids(_):
    step = _library("modular_pipelines.flux3.before_denoise").Flux3TextRoPEInputsStep
    return step._prepare_text_ids(torch.empty(BATCH, WORDS))


def _ideogram_ids(place, _):
    return diffusers.Ideogram4Pipeline._prepare_ids([WORDS, 1], ROWS, COLUMNS, WORDS, "cpu")[place]


def _nabla(_):
    tiles = diffusers.Kandinsky5T2VPipeline.fast_sta_nabla(FRAMES, 1, 1, 1, 1, 1, device="cpu")
    return {"sta_mask": tiles[None, None], "to_fractal": True, "P": 0.9}


def _cameras(_):
    """For each frame, a pose that steps forward, then the focal lengths and the centre."""
    poses = torch.eye(4).repeat(BATCH, FRAMES, 1, 1)
    poses[..., 2, 3] = torch.arange(FRAMES)
    return torch.cat([poses.flatten(2), torch.tensor([4.0, 4.0, 2.0, 1.0]).expand(BATCH, FRAMES, 4)], dim=-1)


def _entry(config=None, **inputs):
    return config or {}, inputs


def _variant(key, config, inputs):
    plain_config, plain_inputs = _ENTRIES[key.partition("/")[0]]
    return plain_config | config, plain_inputs | inputs


_REUSED = {
    "Flux2Transformer2DModel": ("flux2", {}),
    "FluxTransformer2DModel": ("flux", {}),
    "HeliosTransformer3DModel": ("helios", {}),
    "HunyuanVideo15Transformer3DModel": ("hunyuan15", {}),
    "HunyuanVideoTransformer3DModel": ("hunyuan", {}),
    "HunyuanVideoTransformer3DModel/token_replace": ("hunyuan", {"image_condition_type": "token_replace"}),
    "LTX2VideoTransformer3DModel": ("ltx2", {}),
    "LTXVideoTransformer3DModel": ("ltx", {}),
    "MiniMaxH3Transformer3DModel": ("h3", {}),
    "QwenImageTransformer2DModel": ("qwen", {}),
    "SD3Transformer2DModel": ("sd3", {}),
    "SkyReelsV2Transformer3DModel": ("skyreels", {}),
    "WanAnimateTransformer3DModel": ("animate", {}),
    "WanTransformer3DModel": ("wan", {}),
    "WanVACETransformer3DModel": ("vace", {}),
    "ZImageTransformer2DModel": ("z-image", {}),
}

_COGVIDEO = {"sample_frames": 4 * FRAMES - 3, "max_text_seq_length": WORDS}
_ANYFLOW = {"hidden_states": _FRAMES_FIRST, "timestep": _FRAME_TIMES, "r_timestep": _FRAME_TIMES / 2}
_COSMOS3_VIDEO = torch.arange(FRAMES * TOKENS) + WORDS
_ENTRIES = {
    "AceStepTransformer1DModel": _entry(
        {"in_channels": 2 * CHANNELS, "audio_acoustic_hidden_dim": CHANNELS, "sliding_window": 2},
        **_each("hidden_states context_latents", _noise(BATCH, 2 * TOKENS, CHANNELS)),
        timestep_r=_TIMES / 2,
    ),
    "AllegroTransformer3DModel": _entry(
        # Each of the three axes turns an even share of a head.
        {"attention_head_dim": 24, "cross_attention_dim": 48, "sample_frames": FRAMES},
        image_rotary_emb=_allegro_rope,
    ),
    "AnyFlowFARTransformer3DModel": _entry(
        {"chunk_partition": (1, 1), "full_chunk_limit": 1}, **_ANYFLOW, chunk_partition=[1, 1]
    ),
    "AnyFlowTransformer3DModel": _entry(**_ANYFLOW),
    "AuraFlowTransformer2DModel": _entry({"pos_embed_max_size": 16}),
    "BriaFibo2Transformer2DModel": _entry(
        {"injection_layer_ids": (1,), "min_num_gist_tokens": 2, "max_num_gist_tokens": 4, "gist_step": 2}
        | {"gist_min_text_len": 2, "gist_max_text_len": 4},
        encoder_hidden_states=_noise(BATCH, 2, WORDS, TEXT),
    ),
    "BriaFiboTransformer2DModel": _entry(hidden_states=_PACKED, text_encoder_layers=[_TEXT] * 4),
    "BriaTransformer2DModel": _entry(hidden_states=_PACKED),
    "ChromaTransformer2DModel": _entry(hidden_states=_PACKED),
    "ChronoEditTransformer3DModel": _entry(),
    "CogVideoXTransformer3DModel": _entry(_COGVIDEO, hidden_states=_FRAMES_FIRST),
    "CogView3PlusTransformer2DModel": _entry(),
    "CogView4Transformer2DModel": _entry({"rope_axes_dim": (8, 8)}),
    "ConsisIDTransformer3DModel": _entry(
        _COGVIDEO | {"use_rotary_positional_embeddings": True},
        hidden_states=_FRAMES_FIRST,
        image_rotary_emb=_cogvideo_rope,
    ),
    "Cosmos3OmniTransformer": _entry(
        {"patch_latent_dim": 4 * CHANNELS, "rope_axes_dim": (4, 2, 2)},
        **_each("input_ids text_indexes", torch.arange(WORDS)),
        **_each("vision_sequence_indexes vision_mse_loss_indexes", _COSMOS3_VIDEO),
        position_ids=_cosmos3_positions,
        und_len=WORDS,
        sequence_length=WORDS + FRAMES * TOKENS,
        vision_tokens=[_noise(1, *_VIDEO.shape[1:])],
        vision_token_shapes=[(FRAMES, ROWS, COLUMNS)],
        vision_timesteps=torch.full((FRAMES * TOKENS,), 250.0),
        vision_noisy_frame_indexes=[torch.arange(FRAMES)],
    ),
    # Resizing a padding mask would need torchvision, and the learnable position embedding refuses float64.
    "CosmosTransformer3DModel": _entry(
        {"max_size": (4, 8, 8), "concat_padding_mask": False, "extra_pos_embed_type": None}
    ),
    "DiTTransformer2DModel": _entry(hidden_states=_SQUARE, class_labels=torch.tensor([1, 5])),
    "DreamLiteTransformer2DModel": _entry(encoder_hidden_states=_WIDE_TEXT),
    "EasyAnimateTransformer3DModel": _entry({"patch_size": 2}, encoder_hidden_states_t5=None),
    "ErnieImageTransformer2DModel": _entry(text_lens=_PADDED.sum(1)),
    "Flux3Transformer2DModel": _entry(
        {"axes_dims_rope": (4, 4, 4, 4)},
        **_each("hidden_states image_cond_hidden_states", _PACKED),
        img_ids=partial(_flux3_ids, 0),
        image_cond_ids=partial(_flux3_ids, -1),
        txt_ids=_flux3_text_ids,
    ),
    "GlmImageTransformer2DModel": _entry(
        prior_token_id=torch.arange(BATCH * TOKENS).view(BATCH, TOKENS), prior_token_drop=~_UNPADDED
    ),
    "HiDreamImageTransformer2DModel": _entry(
        {"patch_size": 2, "caption_channels": [TEXT, TEXT], "llama_layers": [0, 1, 0, 1], "max_resolution": (8, 8)},
        hidden_states=_SQUARE,
        encoder_hidden_states_llama3=_noise(2, *_TEXT.shape),
        img_ids=None,
    ),
    "HunyuanDiT2DModel": _entry(
        {"patch_size": 2, "text_len": WORDS, "text_len_t5": WORDS, "pooled_projection_dim": 8}
        | {"cross_attention_dim_t5": 16, "use_style_cond_and_image_meta_size": False},
        encoder_hidden_states=_WIDE_TEXT,
        encoder_hidden_states_t5=_noise(BATCH, WORDS, 16),
        image_rotary_emb=lambda _: embeddings.get_2d_rotary_pos_embed(
            HEAD, ((0, 0), (ROWS, COLUMNS)), (ROWS, COLUMNS), output_type="pt"
        ),
    ),
    "HunyuanImageTransformer2DModel": _entry({"rope_axes_dim": (8, 8)}),
    "HunyuanVideoFramepackTransformer3DModel": _entry(
        {"has_image_proj": True, "image_proj_dim": TEXT, "has_clean_x_embedder": True},
        guidance=_TIMES,
        image_embeds=_TEXT,
        hidden_states=_noise(BATCH, CHANNELS, FRAMES, 8, 8),
        latents_history_4x=_noise(BATCH, CHANNELS, 4, 8, 8),
        latents_history_2x=_noise(BATCH, CHANNELS, 2, 8, 8),
        latents_clean=_noise(BATCH, CHANNELS, 1, 8, 8),
        indices_latents_history_4x=torch.arange(4),
        indices_latents_history_2x=torch.arange(4, 6),
        indices_latents_clean=torch.arange(6, 7),
        indices_latents=torch.arange(FRAMES) + 7,
    ),
    "Ideogram4Transformer2DModel": _entry(
        {"mrope_section": (4, 2, 2)},
        hidden_states=_noise(BATCH, WORDS + TOKENS, CHANNELS),
        encoder_hidden_states=_noise(BATCH, WORDS + TOKENS, TEXT),
        position_ids=partial(_ideogram_ids, 0),
        segment_ids=partial(_ideogram_ids, 1),
        indicator=partial(_ideogram_ids, 2),
    ),
    "JoyImageEditPlusTransformer3DModel": _entry(
        hidden_states=_noise(BATCH, TOKENS, CHANNELS, 1, 2, 2), shape_list=[[(1, 2, 3), (1, 1, 2)]] * BATCH
    ),
    "JoyImageEditTransformer3DModel": _entry(),
    "Kandinsky5Transformer3DModel": _entry(hidden_states=_CHANNELS_LAST),
    "Kandinsky6SRTransformer3DModel": _entry(
        # Its sparse attention works on tiles of 8 × 8.
        {"nabla_window": (1, 1, 1)},
        hidden_states=_noise(BATCH, FRAMES, 8, 8, 2 * CHANNELS + 1),
    ),
    "Kandinsky6Transformer3DModel": _entry(
        {"visual_cond": False}, hidden_states=_CHANNELS_LAST, audio_hidden_states=_PACKED
    ),
    "KandinskyS2VTransformer3DModel": _entry(
        {"audio_inject_layers": (0, 1)},
        hidden_states=_noise(1, FRAMES, 8, 8, CHANNELS),
        encoder_hidden_states=_noise(1, WORDS, TEXT),
        audio_hidden_states=_noise(1, 2 * FRAMES, CHANNELS),
        reference_hidden_states=_noise(1, 1, 8, 8, CHANNELS),
        memory_hidden_states=[_noise(1, frames, 8, 8, CHANNELS) for frames in (4, 2, 1)],
        timestep=_TIMES[:1],
        pooled_projections=_noise(1, POOLED),
        visual_rope_pos=[torch.arange(FRAMES) + 7, torch.arange(4), torch.arange(4)],
        reference_rope_pos=[torch.tensor([40]), torch.arange(4), torch.arange(4)],
        memory_rope_pos=[[torch.tensor([8 - 2 * step]), *[torch.arange(0, 4, step)] * 2] for step in (4, 2, 1)],
        audio_rope_pos=torch.arange(2 * FRAMES) // 2,
    ),
    "Krea2Transformer2DModel": _entry(
        {"text_hidden_dim": WIDTH, "num_text_layers": 2},
        hidden_states=_PACKED,
        encoder_hidden_states=_noise(BATCH, WORDS, 2, WIDTH),
        encoder_attention_mask=None,
        position_ids=lambda _: diffusers.Krea2Pipeline.prepare_position_ids(WORDS, ROWS, COLUMNS, "cpu"),
    ),
    "LatteTransformer3DModel": _entry(
        {"patch_size": 2, "norm_type": "ada_norm_single", "video_length": FRAMES},
        hidden_states=_noise(BATCH, CHANNELS, FRAMES, 8, 8),
        encoder_attention_mask=None,
    ),
    "LongCatAudioDiTTransformer": _entry(**_each("hidden_states latent_cond", _PACKED), attention_mask=_UNPADDED),
    "LongCatImageTransformer2DModel": _entry(hidden_states=_PACKED),
    "Lumina2Transformer2DModel": _entry(),
    "LuminaNextDiT2DModel": _entry(
        encoder_hidden_states=_WIDE_TEXT,
        image_rotary_emb=lambda _: embeddings.get_2d_rotary_pos_embed_lumina(HEAD, 8, 8),
        cross_attention_kwargs={},
    ),
    "MiniMaxH3ImageTransformer2DModel": _entry(
        {"rope_freq_dim": 2, "num_pdd_heads": 2},
        hidden_states=_noise(BATCH, TOKENS, 4 * CHANNELS),
        timestep_indices=torch.tensor([1] * WORDS + [0] * TOKENS),
        token_tags=torch.tensor([1] * WORDS + [0] * TOKENS),
        # The text advances along the time axis, and the image comes after it.
        position_ids=torch.tensor(
            [(word, 0.0, 0.0) for word in range(WORDS)] + [(WORDS, *divmod(i, COLUMNS)) for i in range(TOKENS)]
        ),
        image_indices=torch.arange(TOKENS) + WORDS,
        text_indices=torch.arange(WORDS),
        pdd_step_index=1,
    ),
    "MiniMaxMusic3RVQDepthDecoder": _entry(inputs_embeds=_noise(BATCH, TOKENS, WIDTH)),
    "MiniMaxMusic3Transformer1DModel": _entry(
        {"rotary_dim": 8}, hidden_states=_SOUND, encoder_hidden_states=_noise(BATCH, TOKENS, 16)
    ),
    "MochiTransformer3DModel": _entry({"text_embed_dim": 16}, encoder_hidden_states=_noise(BATCH, WORDS, 16)),
    "MotifVideoTransformer3DModel": _entry(),
    "NucleusMoEImageTransformer2DModel": _entry(
        {"out_channels": 1, "num_experts": 2, "capacity_factors": 1.0, "dense_moe_strategy": "leave_first_block_dense"}
        # The dense block's inner width is rounded down to a multiple of 128.
        | {"mlp_ratio": 6.0},
        hidden_states=_PACKED,
    ),
    "OmniGenTransformer2DModel": _entry(
        {"pad_token_id": 0, "rope_scaling": _each("short_factor long_factor", [1.0] * (HEAD // 2))},
        input_ids=torch.arange(BATCH * WORDS).view(BATCH, WORDS),
        input_img_latents=[],
        input_image_sizes={},
        # The timestep is a token too.
        attention_mask=torch.ones(BATCH, WORDS + 1 + TOKENS, WORDS + 1 + TOKENS).tril(),
        position_ids=torch.arange(WORDS + 1 + TOKENS).repeat(BATCH, 1),
    ),
    "OvisImageTransformer2DModel": _entry(hidden_states=_PACKED),
    "PAN2Transformer3DModel": _entry(),
    "PRXTransformer2DModel": _entry({"axes_dim": [8, 8]}, attention_mask=_PADDED),
    "PixArtTransformer2DModel": _entry(),
    "PriorTransformer": _entry(
        {"embedding_dim": TEXT, "num_embeddings": WORDS},
        **_each("hidden_states proj_embedding", _noise(BATCH, TEXT)),
        attention_mask=_PADDED,
    ),
    "QwenImage21Transformer2DModel": _entry(
        hidden_states=_PACKED,
        encoder_hidden_states_mask=None,
        # An image takes one place in the text for every four of its tokens.
        img_mask=torch.tensor([[False] * WORDS + [True] * (TOKENS // 4)] * BATCH),
    ),
    "RFD4ProteinaTransformer": _entry(
        _each("dim_cond pair_repr_dim token_type_emb_dim cath_emb_dim t_emb_dim tri_mult_c", 16)
        # The other features describe a real molecule's chemistry.
        | {"feats_seq": ("xt_bb_ca", "xt_local_latents", "token_type"), "feats_pair_repr": ("xt_bb_ca_pair_dists",)}
        | {"update_pair_repr_every_n": 1},
        bb_ca=_noise(BATCH, TOKENS, 3),
        local_latents=_PACKED,
        padding_mask=_UNPADDED,
        token_type=torch.zeros(BATCH, TOKENS, dtype=torch.long),
        atom37_mask=torch.ones(BATCH, TOKENS, 37, dtype=torch.bool),
        conditioning={"is_in_context_conditioning": ~_UNPADDED, "supports_local_latent": _UNPADDED},
    ),
    "SanaTransformer2DModel": _entry(),
    "SanaVideoTransformer3DModel": _entry(),
    "SanaWMLTX2RefinerTransformer3DModel": _entry(
        hidden_states=_noise(BATCH, FRAMES * TOKENS, CHANNELS),
        timestep=_FRAME_TIMES.repeat_interleave(TOKENS, dim=1),
        video_rotary_emb=lambda model: model.build_rotary_emb_for_absolute_positions(
            BATCH, list(range(FRAMES)), ROWS, COLUMNS, "cpu", 24.0
        ),
    ),
    "SanaWMTransformer3DModel": _entry(
        {"softmax_every_n": 2, "chunk_plucker_channels": CHANNELS, "chunk_plucker_post_attn_blocks": 2},
        **_each("hidden_states chunk_plucker", _noise(BATCH, CHANNELS, FRAMES, ROWS, COLUMNS)),
        timestep=_FRAME_TIMES[:, None],
        encoder_hidden_states=_noise(BATCH, 1, WORDS, TEXT),
        camera_conditions=_cameras,
    ),
    "StableAudio3DiTModel": _entry({"local_add_cond_dim": CHANNELS, "num_memory_tokens": 2}, hidden_states=_SOUND),
    "StableAudioDiTModel": _entry(
        hidden_states=_SOUND,
        global_hidden_states=_noise(BATCH, 1, POOLED),
        rotary_embedding=lambda _: embeddings.get_1d_rotary_pos_embed(
            HEAD // 2, TOKENS + 1, use_real=True, repeat_interleave_real=False
        ),
    ),
    "T5FilmDecoder": _entry(
        {"targets_length": TOKENS}, encodings_and_masks=[(_WIDE_TEXT, _PADDED)], decoder_input_tokens=_PACKED
    ),
    "Transformer2DModel": _entry(
        {"num_embeds_ada_norm": None, "caption_channels": None}, encoder_hidden_states=_WIDE_TEXT
    ),
    "TransformerTemporalModel": _entry(
        {"cross_attention_dim": None},
        hidden_states=_noise(BATCH * TOKENS, CHANNELS, ROWS, COLUMNS),
        encoder_hidden_states=None,
        num_frames=TOKENS,
    ),
    "WanAnimate2Transformer3DModel": _entry(
        {"in_dim": 2 * CHANNELS, "out_dim": CHANNELS, "text_len": WORDS, "use_img_emb": False},
        condition_latents=_VIDEO,
        kv_cache=lambda _: _library("models.transformers.transformer_wan_animate_2").WanAnimate2KVCache(2),
        kv_cache_mode="extract",
        seq_len=FRAMES * TOKENS,
        offset_grid_sizes=torch.tensor([[FRAMES, ROWS, COLUMNS]]),
    ),
}
# Each is laid over its model's entry.
_CHANGES = {
    "ChromaTransformer2DModel/mask": _entry(attention_mask=torch.cat([_PADDED, _UNPADDED], dim=1)),
    "CogVideoXTransformer3DModel/rotary": _entry(
        {"use_rotary_positional_embeddings": True}, image_rotary_emb=_cogvideo_rope
    ),
    "Cosmos3OmniTransformer/relu2": _entry(
        {"hidden_act": "relu2", "qk_norm_for_text": False, "use_und_k_norm_for_gen": True}
    ),
    "CosmosTransformer3DModel/img_context": _entry(
        {"img_context_dim_in": POOLED, "img_context_dim_out": WIDTH, "img_context_num_tokens": 2},
        encoder_hidden_states=(_TEXT, _noise(BATCH, 2, POOLED)),
    ),
    "CosmosTransformer3DModel/extra_pos_embed": _entry({"extra_pos_embed_type": "learnable"}),
    "CosmosTransformer3DModel/per_frame": _entry(timestep=_FRAME_TIMES.view(BATCH, 1, FRAMES, 1, 1)),
    "Kandinsky5Transformer3DModel/nabla": _entry(
        {"attention_type": "nabla"},
        hidden_states=_noise(BATCH, FRAMES, 16, 16, CHANNELS),
        visual_rope_pos=[_GRID[0], torch.arange(8), torch.arange(8)],
        sparse_params=_nabla,
    ),
    "Krea2Transformer2DModel/grouped_masked": _entry(
        # Four heads, since a single key head would broadcast whether or not it was grouped rightly.
        {"num_attention_heads": 4, "num_key_value_heads": 2},
        encoder_attention_mask=_PADDED,
    ),
    "QwenImage21Transformer2DModel/condition": _entry(
        hidden_states=_noise(BATCH, 4 + TOKENS, CHANNELS),
        encoder_hidden_states=_noise(BATCH, 4, TEXT),
        encoder_hidden_states_mask=torch.tensor([[True] * 4, [True] * 3 + [False]]),
        img_shapes=[[(1, 2, 2), (1, ROWS, COLUMNS)]] * BATCH,
        img_mask=torch.tensor([[False, True, False, False] + [True] * (TOKENS // 4)] * BATCH),
    ),
    "SanaTransformer2DModel/qk_norm": _entry({"qk_norm": "rms_norm_across_heads"}),
}
_ENTRIES |= {key: _variant(key, *changes) for key, changes in _CHANGES.items()}

NAMES = sorted(key for key in (*_REUSED, *_ENTRIES) if "/" not in key)
VARIANTS = sorted(key for key in (*_REUSED, *_ENTRIES) if "/" in key)
# These use flex attention, which on a CPU runs only under `torch.no_grad()`.
NO_GRADIENTS = ["AnyFlowFARTransformer3DModel", "Kandinsky5Transformer3DModel/nabla", "Kandinsky6SRTransformer3DModel"]


def _taken(function, shared):
    names = inspect.signature(function).parameters
    return {name: value for name, value in shared.items() if name in names}


def build(key):
    """Every parameter is drawn anew, since a gate left at zero would hide its block. bfloat16 holds them exactly."""
    if key in _REUSED:
        name, changes = _REUSED[key]
        return tiny.build(name, **changes)
    cls = getattr(_library("models.transformers"), key.partition("/")[0])
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(1)
        model = cls(**_taken(cls.__init__, _CONFIG) | _ENTRIES[key][0])
        for path, parameter in model.named_parameters():
            gain = parameter.dim() == 1 and path.endswith(("weight", "gamma"))
            parameter.normal_(mean=float(gain), std=0.2 if parameter.dim() <= 1 else parameter[0].numel() ** -0.5)
            parameter.copy_(parameter.bfloat16())
    if key.endswith("/nabla"):
        # Only flex reads a block mask. `set_attention_backend` would change the default for every other model too.
        for block in model.visual_transformer_blocks:
            block.self_attention.processor._attention_backend = "flex"
    return model.eval()


def _inputs(key, model, dtype):
    generator = torch.Generator().manual_seed(2)

    def realize(value):
        if callable(value):
            # Position ids and rotary tables keep the precision that the pipelines give them.
            value = value(model)
        elif isinstance(value, torch.Tensor):
            # Copied, as the tables are shared between models and some write to their inputs.
            return value.to(dtype if value.is_floating_point() else value.dtype, copy=True)
        if isinstance(value, _Noise):
            return torch.randn(value.shape, generator=generator).bfloat16().to(dtype)
        return value

    return tree_map(realize, _taken(type(model).forward, _INPUTS) | _ENTRIES[key][1])


def run(key, model, dtype=torch.float32):
    """All the outputs of a forward on seeded inputs, as one flat tensor."""
    if key in _REUSED:
        return tiny.run(model, tiny.inputs(_REUSED[key][0], dtype))
    return torch.cat([output.flatten() for output in outputs_of(model(**_inputs(key, model, dtype)))])
