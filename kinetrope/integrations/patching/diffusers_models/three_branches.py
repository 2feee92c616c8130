"""diffusers' Sana, Kandinsky 5 and Cosmos: blocks attend to their own tokens, then to the text, and run an MLP."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations._layers import CosSin, in_heads, normalise
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks

_COSMOS_ADDED = "extra_pos_emb attention_mask controlnet_residual latents block_idx"


@taking("hidden_states attention_mask encoder_hidden_states encoder_attention_mask timestep height width")
def _sana_block(block: Any, x: Tensor, unused: Any, text: Any, mask: Any, temb: Tensor, *grid: int) -> Tensor:
    vectors = (block.scale_shift_table + temb.reshape(len(x), 6, -1)).unbind(1)
    y, gate, shift, scale, mlp_gate = blocks.modulate(x, vectors, block.norm1)
    x = ops.gated_residual(x, block.attn1(y), gate)
    y = block.attn2(x, encoder_hidden_states=text, attention_mask=mask)
    x, y = blocks.join(x, y, (None, shift, scale), block.norm2)
    y = block.ff(y.unflatten(1, grid).permute(0, 3, 1, 2))
    return ops.gated_residual(x, y.flatten(2).transpose(1, 2), mlp_gate)


def _sana_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    height = math.gcd(sizes.tokens, 32)
    given = {"timestep": sizes.vectors(1, count=6), "height": height, "width": sizes.tokens // height}
    heads = sizes.heads, sizes.head_dim
    return cls(sizes.width, *heads, 0.0, *heads, sizes.width), sizes.streams() | given


def sana_recipe(cls: type) -> Recipe:
    """Only the modulation and the residuals, since its attention is linear and its MLP a convolution."""
    block = blocks.step(cls, _sana_block, "norm1 norm2", "attn1 attn2 ff", "scale_shift_table")
    return blocks.recipe(cls, _sana_sample, block)


@taking("visual_embed text_embed time_embed rope sparse_params")
def _k5_block(block: Any, x: Tensor, text: Tensor, temb: Tensor, matrices: Tensor, sparse: Any) -> Tensor:
    own, cross, vectors = block.self_attention, block.cross_attention, block.visual_modulation(temb).chunk(9, -1)
    y = own(blocks.modulate(x, vectors, block.self_attention_norm, own)[0], rotary_emb=matrices, sparse_params=sparse)
    x, y = blocks.join(x, y, vectors[2:5], block.cross_attention_norm, cross)
    y = cross(y, encoder_hidden_states=text)
    return blocks.finish(x, y, vectors[5:], block.feed_forward_norm, block.feed_forward)


@taking("hidden_states encoder_hidden_states sparse_params rotary_emb")
def _k5_attention(attn: Any, x: Any, text: Tensor | None, sparse: Any, matrices: Tensor | None) -> Tensor | Decline:
    norms, eps = (attn.query_norm, attn.key_norm), torch.finfo(torch.float32).eps  # torch's, for the float32 they get
    are_stock = all(type(norm) is nn.RMSNorm and norm.eps is None and not is_hooked(norm) for norm in norms)
    if sparse is not None or not are_stock:
        return Decline("sparse attention" if sparse is not None else "another norm, or a hook on one")
    source = x if text is None else text
    q, k, v = in_heads([attn.to_query(x), attn.to_key(source), attn.to_value(source)], len(norms[0].weight))
    if matrices is None:
        q, k = (normalise(y, "rms", norm.weight, None, eps) for y, norm in zip((q, k), norms, strict=True))
    else:
        weights = {"q_weight": norms[0].weight, "k_weight": norms[1].weight, "eps": eps}
        turned = ops.rope(q, k, *matrices[..., 0, :, :, 0].unbind(-1), interleaved=True, norm="head", **weights)
        q, k = (y.bfloat16().to(y.dtype) for y in turned)  # as the library rounds them, whatever the dtype
    return attn.out_layer(attention.attend(attn, q, k, v))


def _k5_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block, (x, text) = sizes.block or cls(sizes.width, 512, 4 * sizes.width, sizes.head_dim), sizes.streams().values()
    cos, sin = sizes.tables(1, sizes.tokens, 1, twice=False)
    matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
    temb = 0.1 * sizes.normal(1, block.visual_modulation.out_layer.in_features)
    return block, {"visual_embed": x, "text_embed": text, "rope": matrices, "time_embed": temb, "sparse_params": None}


def kandinsky5_recipe(cls: type) -> Recipe:
    """All three branches are modulated, and RoPE comes as 2×2 matrices."""
    kandinsky, norms = library_of(cls), "self_attention_norm cross_attention_norm feed_forward_norm"
    block = blocks.step(cls, _k5_block, norms, "visual_modulation self_attention cross_attention feed_forward")
    children = "to_query", "to_key", "to_value", "query_norm", "key_norm", "out_layer"
    fields: Any = {"inlets": "to_query to_key to_value", "reads": ("processor", "num_heads"), "children": children}
    attend = attention.step(kandinsky.Kandinsky5Attention, _k5_attention, kandinsky.Kandinsky5AttnProcessor, **fields)
    return blocks.recipe(cls, _k5_sample, block, attend)


@taking(f"{blocks.STREAMS} embedded_timestep temb image_rotary_emb {_COSMOS_ADDED}")
def _cosmos_block(block: Any, x: Tensor, text: Any, time: Tensor, temb: Tensor | None, tables: Any, *added: Any) -> Any:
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
def _cosmos_attention(attn: Any, x: Any, text: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    source = x if text is None else text
    q, k, v = in_heads([attn.to_q(x), attn.to_k(source), attn.to_v(source)], attn.inner_dim // attn.heads)
    tables = tables and [table.chunk(2, -1)[0].to(q.device) for table in tables]
    q, k = blocks.norm_and_rotate(q, k, (attn.norm_q, attn.norm_k), tables, interleaved=False)
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def _sees_no_picture(attn: nn.Module) -> bool:
    return not hasattr(attn, "q_img")


def _cosmos_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block = sizes.block or cls(sizes.heads, sizes.head_dim, sizes.width, adaln_lora_dim=min(sizes.width, 256))
    text = sizes.normal(1, sizes.words, block.attn2.to_k.in_features)
    given = {"encoder_hidden_states": (text, None) if block.img_context else text, "temb": sizes.vectors(1, count=3)}
    tables = [table.repeat(1, 2) for table in sizes.tables(sizes.tokens, twice=False)]
    return block, sizes.streams() | given | {"embedded_timestep": sizes.vectors(1), "image_rotary_emb": tables}


def cosmos_recipe(cls: type) -> Recipe:
    """Each branch has low-rank modulation of its own, and RoPE is half-split."""
    cosmos, ends, norms = library_of(cls), ("before_proj", "after_proj"), "norm1.norm norm2.norm norm3.norm"
    block = blocks.step(cls, _cosmos_block, norms, "attn1 attn2 ff", *ends, optional_children=ends)
    attend = attention.step(
        cosmos.Attention, _cosmos_attention, cosmos.CosmosAttnProcessor2_0, applies=_sees_no_picture
    )
    return blocks.recipe(cls, _cosmos_sample, block, attend)
