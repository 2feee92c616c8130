"""diffusers' Cosmos and Cosmos 3, whose RoPE is half-split."""

from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations._layers import CosSin, in_heads
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks

_ADDED = "extra_pos_emb attention_mask controlnet_residual latents block_idx"


@taking(f"{blocks.STREAMS} embedded_timestep temb image_rotary_emb {_ADDED}")
def _block(block: Any, x: Tensor, text: Any, time: Tensor, temb: Tensor | None, tables: Any, *added: Any) -> Any:
    positions, mask, control, latents, _ = added
    if control is not None and block.after_proj is not None:
        return Decline("a ControlNet's residual in a ControlNet")
    x = x if block.before_proj is None else block.before_proj(x) + latents
    x = x if positions is None else x + positions
    rows = (norm.linear_2(norm.linear_1(norm.activation(time))) for norm in (block.norm1, block.norm2, block.norm3))
    own, cross, mlp = ((each if temb is None else each + temb).chunk(3, -1) for each in rows)
    y, gate = blocks.modulate(x, own, block.norm1.norm, block.attn1)
    x, y = blocks.join(x, block.attn1(y, image_rotary_emb=tables), (gate, *cross[:2]), block.norm2.norm, block.attn2)
    y = block.attn2(y, encoder_hidden_states=text, attention_mask=mask)
    x = blocks.finish(x, y, (cross[2], *mlp), block.norm3.norm, block.ff)
    x = x if control is None else x.add_(control)
    return x if block.after_proj is None else (x, block.after_proj(x))


@taking(attention.USUAL, "image_rotary_emb")
def _attention(attn: Any, x: Any, text: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    source = x if text is None else text
    q, k, v = in_heads([attn.to_q(x), attn.to_k(source), attn.to_v(source)], attn.inner_dim // attn.heads)
    tables = tables and [table.chunk(2, -1)[0].to(q.device) for table in tables]
    q, k = blocks.norm_and_rotate(q, k, (attn.norm_q, attn.norm_k), tables, interleaved=False)
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def _sees_no_picture(attn: nn.Module) -> bool:
    return not hasattr(attn, "q_img")


def _sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block = sizes.block or cls(sizes.heads, sizes.head_dim, sizes.width, adaln_lora_dim=min(sizes.width, 256))
    text = sizes.normal(1, sizes.words, block.attn2.to_k.in_features)
    given = {"encoder_hidden_states": (text, None) if block.img_context else text, "temb": sizes.vectors(1, count=3)}
    tables = [table.repeat(1, 2) for table in sizes.tables(sizes.tokens, twice=False)]
    return block, sizes.streams() | given | {"embedded_timestep": sizes.vectors(1), "image_rotary_emb": tables}


def recipe(cls: type) -> Recipe:
    """Three branches, each with low-rank modulation of its own."""
    cosmos, ends, norms = library_of(cls), ("before_proj", "after_proj"), "norm1.norm norm2.norm norm3.norm"
    block = blocks.step(cls, _block, norms, "attn1 attn2 ff", *ends, optional_children=ends)
    attend = attention.step(cosmos.Attention, _attention, cosmos.CosmosAttnProcessor2_0, applies=_sees_no_picture)
    return blocks.recipe(cls, _sample, block, attend)


@taking("und_seq gen_seq rotary_emb")
def _cosmos3_layer(layer: Any, text: Tensor, media: Tensor, tables: CosSin) -> tuple[Tensor, Tensor]:
    attn, none = layer.self_attn, (None,) * 4  # no modulation, and no gates
    text_in = blocks.modulate(text, none, layer.input_layernorm, attn)[0]
    text_out, media_out = attn(text_in, blocks.modulate(media, none, layer.input_layernorm_moe_gen, attn)[0], tables)
    text = blocks.finish(text, text_out, none, layer.post_attention_layernorm, layer.mlp)
    return text, blocks.finish(media, media_out, none, layer.post_attention_layernorm_moe_gen, layer.mlp_moe_gen)


@taking("und_seq gen_seq rotary_emb")
def _cosmos3_attention(attn: Any, text: Any, media: Any, tables: CosSin) -> tuple[Tensor, Tensor]:
    halves = [table.chunk(2, -1)[0] for table in tables]
    q, k, v = (x[None] for x in attention.project(attn, text, None))
    # The generated stream may see the text's keys under a norm of their own.
    seen = k if attn.k_norm_und_for_gen is None else attn.k_norm_und_for_gen(k)
    (q, k), seen = ops.rope(q, k, *halves[:2]), ops.rope(seen, None, *halves[:2])[0]
    own_q, own_k, own_v = (x[None] for x in attention.project(attn, media, halves[2:], added=True, halves=True))
    out = attention.attend(attn, own_q, torch.cat([seen, own_k], 1), torch.cat([v, own_v], 1))
    return attn.to_out(attention.attend(attn, q, k, v, causal=True)[0]), attn.to_add_out(out[0])


def _is_gated(mlp: Any) -> bool:
    return mlp.hidden_act == "silu"


def _cosmos3_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    heads = sizes.head_dim, sizes.heads, max(sizes.heads // 4, 1)
    block = sizes.block or cls(sizes.width, *heads, 3 * sizes.width, False, 1e-6)
    text, media = (sizes.normal(length, block.hidden_size) for length in (sizes.words, sizes.tokens))
    tables = [table.repeat(1, 2) for x in (text, media) for table in sizes.tables(len(x), twice=False)]
    return block, {"gen_seq": media, "und_seq": text, "rotary_emb": tables}


def cosmos3_recipe(cls: type) -> Recipe:
    """A causal text stream and a generated one that sees it, packed, each with its own weights."""
    cosmos = library_of(cls)
    norms = "input_layernorm input_layernorm_moe_gen post_attention_layernorm post_attention_layernorm_moe_gen"
    kinds = cosmos.Cosmos3PackedMoTAttention, _cosmos3_attention, cosmos.Cosmos3AttnProcessor
    mlp = blocks.swiglu_step(cosmos.Cosmos3VLTextMLP, "gate_proj up_proj down_proj", "act_fn", applies=_is_gated)
    block = blocks.step(cls, _cosmos3_layer, norms, "self_attn mlp mlp_moe_gen")
    return blocks.recipe(cls, _cosmos3_sample, block, attention.step(*kinds, others="k_norm_und_for_gen"), mlp)
