"""diffusers' Flux2: modulation that all blocks share, SwiGLU, and single blocks with one projection for everything."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._layers import CosSin, in_heads
from kinetrope.integrations.patching._step import Recipe, Step, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.diffusers_models._norms import norm_and_rotate
from kinetrope.integrations.patching.samples import Sample, SampleSizes


@taking(f"{blocks.STREAMS} temb_mod_img temb_mod_txt image_rotary_emb joint_attention_kwargs")
def _double_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, text_temb: Tensor, *others: Any) -> Any:
    own = blocks.modulate(image, temb.chunk(6, -1), block.norm1, block.attn)
    modulated = own, blocks.modulate(text, text_temb.chunk(6, -1), block.norm1_context, block.attn)
    tables, options = others
    image, text = blocks.finish_streams(block, image, text, modulated, image_rotary_emb=tables, **options or {})
    return blocks.saturate(text), image


@taking(f"{blocks.STREAMS} temb_mod image_rotary_emb joint_attention_kwargs split_hidden_states text_seq_len")
def _single_block(block: Any, x: Tensor, text: Any, temb: Tensor, tables: Any, options: Any, *others: Any) -> Any:
    split, words = others
    if text is not None:
        x, words = torch.cat([text, x], 1), text.shape[1]
    y, gate = blocks.modulate(x, temb.chunk(3, -1), block.norm, block.attn)
    y = block.attn(hidden_states=y, image_rotary_emb=tables, **options or {})
    x = blocks.saturate(ops.gated_residual(x, y, gate))
    return (x[:, :words], x[:, words:]) if split else x


@taking("hidden_states attention_mask image_rotary_emb")
def _attention_beside_mlp(attn: Any, x: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    projected, own = attn.to_qkv_mlp_proj(x), 3 * attn.inner_dim
    # Under tensor parallelism this rank has a share of each part.
    width = projected.shape[-1] * own // (own + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    q, k, v = in_heads(projected[..., :width].chunk(3, -1), attn.head_dim)
    q, k = norm_and_rotate(q, k, (attn.norm_q, attn.norm_k), attention.halved(tables, q))
    return attn.to_out(torch.cat([attention.attend(attn, q, k, v, mask), attn.mlp_act_fn(projected[..., width:])], -1))


def _swiglu(layer: Any, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return ops.activation(gate, "silu", up=up)


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    names = {"temb_mod": 3} if "Single" in cls.__name__ else {"temb_mod_img": 6, "temb_mod_txt": 6}
    given = sizes.streams() | {name: sizes.vectors(1, count=count) for name, count in names.items()}
    given["image_rotary_emb"] = sizes.tables(sizes.words + sizes.tokens)
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def recipe(cls: type) -> Recipe:
    flux2 = library_of(cls)
    if "Single" in cls.__name__:
        block, kinds = blocks.step(cls, _single_block, "norm", "attn"), flux2.Flux2ParallelSelfAttention
        reads = "processor", "head_dim", "mlp_hidden_dim", "mlp_mult_factor"
        children = "to_qkv_mlp_proj", "mlp_act_fn"
        fields: Any = {"inlets": children[0], "reads": reads, "children": children}
        attend = attention.step(kinds, _attention_beside_mlp, flux2.Flux2ParallelSelfAttnProcessor, **fields)
        gate = partial(blocks.gate_obstacle, "gate_fn")
        swiglu = Step("SwiGLU", flux2.Flux2SwiGLU, _swiglu, children=("gate_fn",), obstacle=gate)
        return blocks.recipe(cls, _sample, block, attend, swiglu)
    block = blocks.step(cls, _double_block, "norm1 norm1_context norm2 norm2_context", "attn ff ff_context")
    attend = attention.step(flux2.Flux2Attention, attention.flux_attention, flux2.Flux2AttnProcessor)
    attend = replace(attend, reads=(*attend.reads, "add_q_proj"))  # only with text is it Flux's
    mlp = blocks.swiglu_step(flux2.Flux2FeedForward, "linear_in linear_out", "act_fn")
    return blocks.recipe(cls, _sample, block, attend, mlp)
