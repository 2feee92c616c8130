"""diffusers' Krea 2, Z-Image, MiniMax H3 and Qwen-Image 2.1: all tokens in one stream, and no cross-attention."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.modeling_utils import get_parameter_dtype
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations import diffusers_internals
from kinetrope.integrations._layers import CosSin
from kinetrope.integrations.patching._step import Decline, Recipe, Step, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks

_CACHING = "layer_cache kv_cache_mode cache_write_slice segments key_valid"


@taking("hidden_states temb image_rotary_emb attention_mask")
def _krea2_block(block: Any, x: Tensor, temb: Tensor, tables: CosSin | None, mask: Tensor | None) -> Tensor:
    table = temb.unflatten(-1, (6, -1)) + block.scale_shift_table
    scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = table.unbind(-2)
    y = blocks.modulate(x, (shift, scale), block.norm1, block.attn)[0]
    y = block.attn(y, attention_mask=mask, image_rotary_emb=tables)
    return blocks.finish(x, y, (gate, mlp_shift, mlp_scale, mlp_gate), block.norm2, block.ff)


@taking("hidden_states attention_mask image_rotary_emb")
def _krea2_attention(attn: Any, x: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    q, k, v = attention.project(attn, x, attention.halved(tables, x))
    return attn.to_out[0](attention.attend(attn, q, k, v, mask) * attn.to_gate(x).sigmoid())


def _krea2_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    given = {"hidden_states": sizes.normal(1, sizes.tokens, sizes.width), "temb": sizes.vectors(1, 1, count=6)}
    block = cls(sizes.width, sizes.width * 8 // 3, sizes.heads, max(sizes.heads // 4, 1), 1e-5)
    return block, given | {"image_rotary_emb": sizes.tables(sizes.tokens)}


def krea2_recipe(cls: type) -> Recipe:
    """Grouped heads, and a gate on attention's result."""
    krea2, block = library_of(cls), blocks.step(cls, _krea2_block, "norm1 norm2", "attn ff", "scale_shift_table")
    attend = attention.step(krea2.Krea2Attention, _krea2_attention, krea2.Krea2AttnProcessor, inlets="to_gate")
    mlp = blocks.swiglu_step(krea2.Krea2SwiGLU, "gate up down", parameter="hidden_states")
    return blocks.recipe(cls, _krea2_sample, block, attend, mlp)


@taking("x attn_mask freqs_cis adaln_input noise_mask adaln_noisy adaln_clean")
def _z_block(block: Any, x: Tensor, mask: Any, turns: Any, temb: Any, is_noisy: Any, *noisy_and_clean: Any) -> Tensor:
    index, scale, gate, ffn_scale, ffn_gate = None, None, None, None, None
    if block.modulation:
        if is_noisy is None:
            table = block.adaLN_modulation(temb)
        else:
            table = torch.cat([block.adaLN_modulation(each) for each in noisy_and_clean])
            index = torch.arange(len(x), device=x.device)[:, None] + len(x) * (is_noisy != 1)
        scale, gate, ffn_scale, ffn_gate = table.chunk(4, 1)
        gate, ffn_gate = gate.tanh(), ffn_gate.tanh()
    y = blocks.modulate(x, (None, scale), block.attention_norm1, block.attention, index=index)[0]
    y = blocks.normed(block.attention(y, attention_mask=mask, freqs_cis=turns), block.attention_norm2)
    x, y = blocks.join(x, y, (gate, None, ffn_scale), block.ffn_norm1, block.feed_forward, index=index)
    return ops.gated_residual(x, blocks.normed(block.feed_forward(y), block.ffn_norm2), ffn_gate, index=index)


@taking(attention.USUAL, "freqs_cis")
def _z_attention(attn: Any, x: Any, unused: Any, mask: Tensor | None, turns: Tensor | None) -> Tensor:
    q, k, v = attention.project(attn, x, attention.from_complex(turns))
    mask = mask[:, None, None] if mask is not None and mask.dim() == 2 else mask
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def _z_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block = cls(0, sizes.width, sizes.heads, sizes.heads, 1e-5, True)
    x, embedding = sizes.normal(1, sizes.tokens, sizes.width), sizes.normal(1, block.adaLN_modulation[0].in_features)
    turns = torch.complex(*sizes.tables(1, sizes.tokens, twice=False))
    return block, {"x": x, "attn_mask": None, "freqs_cis": turns, "adaln_input": embedding}


def z_image_recipe(cls: type) -> Recipe:
    """Z-Image: a norm before and after each branch, scales with no shifts, and complex RoPE tables."""
    z_image, norms = library_of(cls), "attention_norm1 attention_norm2 ffn_norm1 ffn_norm2"
    optional = ("adaLN_modulation",)
    block = blocks.step(cls, _z_block, norms, "attention feed_forward", "modulation", optional_children=optional)
    attend = attention.step(z_image.Attention, _z_attention, z_image.ZSingleStreamAttnProcessor)
    return blocks.recipe(cls, _z_sample, block, attend, blocks.swiglu_step(z_image.FeedForward, "w1 w3 w2"))


@taking("hidden_states temb adaln_indices rotary_emb attention_mask")
def _h3_block(block: Any, x: Tensor, temb: Tensor, index: Tensor, tables: CosSin | None, mask: Tensor | None) -> Tensor:
    # Called as a module, and its weights never read, so that a cache can stand in for it.
    y, *vectors = blocks.modulate(x, block.adaln_proj(temb), block.norm1, block.attn, index=index)
    return blocks.finish(x, block.attn(y, tables, mask), vectors, block.norm2, block.ff, index)


@taking("hidden_states rotary_emb attention_mask")
def _h3_attention(attn: Any, x: Any, tables: CosSin | None, mask: Tensor | None) -> Tensor:
    # Each table holds its angles, and then the same again. The text refiner has none.
    tables = tables and [table.chunk(2, -1)[0] for table in tables]
    q, k, v = attention.project(attn, x, tables, fusable=True, halves=True)
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def _h3_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block = sizes.block or cls(sizes.width, sizes.heads, sizes.head_dim, 3 * sizes.width, sizes.width, 1e-5, 1e-5)
    tokens = sizes.tokens
    x = sizes.normal(1, tokens, block.attn.to_q.in_features)
    return block, {
        "hidden_states": x,
        "temb": sizes.normal(2, block.adaln_proj.linear.in_features, dtype=torch.float32),
        # Two timesteps of three modalities, each in one run as a packed sequence has them.
        "adaln_indices": torch.arange(tokens, device=x.device) * 6 // tokens,
        "rotary_emb": [table[:, : 3 * sizes.head_dim // 8].repeat(1, 2) for table in sizes.tables(tokens, twice=False)],
    }


def _h3_attention_step(h3: Any) -> Step:
    return attention.step(h3.MiniMaxH3Attention, _h3_attention, h3.MiniMaxH3AttnProcessor)


def h3_recipe(cls: type) -> Recipe:
    """Modulation by a table row for each token, and half-split RoPE on part of each head."""
    block = blocks.step(cls, _h3_block, "norm1 norm2", "adaln_proj attn ff")
    return blocks.recipe(cls, _h3_sample, block, _h3_attention_step(library_of(cls)))


def _h3_final_adaln(layer: Any, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
    vectors = layer.linear(F.silu(temb).to(get_parameter_dtype(layer.linear))).chunk(2, -1)
    return blocks.modulate(hidden_states, vectors, layer.norm, index=timestep_indices)[0]


def _h3_final_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    given = {"hidden_states": sizes.normal(1, sizes.tokens, sizes.width), "temb": sizes.normal(2, sizes.width)}
    return cls(sizes.width, sizes.width, 1e-5), given | {"timestep_indices": torch.arange(sizes.tokens) % 2}


def h3_model_recipe(cls: type) -> Recipe:
    """Outside the blocks: the final norm, and the text refiner's attention and MLP."""
    h3 = library_of(cls)
    final = blocks.adaln_step(h3.MiniMaxH3AdaLayerNormOut, _h3_final_adaln, "linear", "final AdaLN")
    return blocks.recipe(final.cls, _h3_final_sample, final, _h3_attention_step(h3))


@taking(f"hidden_states modulation rotary_emb attention_mask target_token_mask {_CACHING}")
def _qwen21_block(block: Any, x: Tensor, table: Tensor, turns: Any, mask: Any, is_target: Any, *caching: Any) -> Tensor:
    # The prefix takes the table's last row, which is for a timestep of zero.
    samples = torch.arange(len(x), device=x.device)[:, None]
    index = None if is_target is None else samples.where(is_target, len(table) - 1)
    scale, gate, mlp_scale, mlp_gate = table.chunk(4, -1)
    y = blocks.modulate(x, (None, scale), block.img_norm1, block.attn, index=index)[0]
    others = dict(zip(_CACHING.split(), caching, strict=True))
    y = block.attn(hidden_states=y, attention_mask=mask, rotary_emb=turns, **others)
    vectors = gate.tanh(), None, mlp_scale, mlp_gate.tanh()
    return blocks.saturate(blocks.finish(x, y, vectors, block.img_norm2, block.img_mlp, index))


@taking("hidden_states", f"attention_mask rotary_emb {_CACHING}")
def _qwen21_attention(attn: Any, x: Any, mask: Any, turns: Tensor | None, *caching: Any) -> Tensor | Decline:
    cache, mode, written, segments, counts = caching
    if segments is not None and diffusers_internals.attention_backend(attn.processor) is not None:
        return Decline("a prefix beside a backend of your choice")
    q, k, v = attention.project(attn, x, attention.from_complex(turns))
    if cache is not None and mode == "extract" and written is not None:
        cache.store(k[:, written].clone(), v[:, written].clone())
    elif cache is not None and mode == "cached":
        k, v = (torch.cat(both, 1) for both in zip(cache.get(), (k, v), strict=True))
    if segments is None:
        return attention.project_out(attn, attention.attend(attn, q, k, v, mask))
    outs = []
    for start, end, is_text in (*segments, (segments[-1][1] if segments else 0, k.shape[1], False)):
        seen = None if counts is None else counts[:, None, None, :end]
        if is_text:
            causal = q.new_ones(1, 1, end - start, end, dtype=torch.bool).tril(start)
            seen = causal if seen is None else causal & seen
        outs.append(attention.attend(attn, q[:, start:end], k[:, :end], v[:, :end], seen))
    return attention.project_out(attn, torch.cat(outs, 1))


def _qwen21_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    x, turns = sizes.normal(1, sizes.tokens, sizes.width), torch.complex(*sizes.tables(sizes.tokens, twice=False))
    given = {"hidden_states": x, "modulation": sizes.vectors(2, count=4), "rotary_emb": turns}
    given["target_token_mask"] = torch.arange(sizes.tokens, device=x.device) >= sizes.tokens // 8 + 1
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def qwen21_recipe(cls: type) -> Recipe:
    """Qwen-Image 2.1: scales with no shifts, and a block-causal prefix whose keys may be cached."""
    v21, block = library_of(cls), blocks.step(cls, _qwen21_block, "img_norm1 img_norm2", "attn img_mlp")
    attend = attention.step(v21.QwenImage21Attention, _qwen21_attention, v21.QwenImage21AttnProcessor)
    mlp = blocks.swiglu_step(v21.QwenImage21SwiGLUFeedForward, "gate_layer proj out", "activation_fn", "hidden_states")
    return blocks.recipe(cls, _qwen21_sample, block, attend, mlp)
