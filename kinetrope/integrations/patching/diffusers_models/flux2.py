"""diffusers' Flux2: modulation that all blocks share, SwiGLU, and single blocks with one projection for everything."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.patching._layers import CosSin, in_heads
from kinetrope.integrations.patching._step import Decline, Recipe, Step, library_of
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.samples import SampleSizes


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: CosSin | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    image, text, options = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
    modulated = (
        shared.modulate(image, temb_mod_img.chunk(6, -1), block.norm1),
        shared.modulate(text, temb_mod_txt.chunk(6, -1), block.norm1_context),
    )
    image, text = shared.finish_streams(block, image, text, modulated, image_rotary_emb=image_rotary_emb, **options)
    return shared.saturate(text), image


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: CosSin | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    x, words = hidden_states, text_seq_len
    if encoder_hidden_states is not None:
        x, words = torch.cat([encoder_hidden_states, x], 1), encoder_hidden_states.shape[1]
    y, gate = shared.modulate(x, temb_mod.chunk(3, -1), block.norm)
    y = block.attn(hidden_states=y, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    x = shared.saturate(ops.gated_residual(x, y, gate))
    return (x[:, :words], x[:, words:]) if split_hidden_states else x


def _attention_beside_mlp(
    attn: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: CosSin | None = None,
    **kwargs: Any,
) -> Tensor | Decline:
    if reason := shared.attention_obstacle(attn, image_rotary_emb, kwargs):
        return Decline(reason)
    projected, own = attn.to_qkv_mlp_proj(hidden_states), 3 * attn.inner_dim
    # Under tensor parallelism this rank has a share of each part.
    width = projected.shape[-1] * own // (own + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    q, k, v = in_heads(projected[..., :width].chunk(3, -1), attn.head_dim)
    q, k = shared.norm_and_rotate(q, k, attn.norm_q, attn.norm_k, shared.halved(image_rotary_emb, q.device))
    attended = shared.attend(attn, q, k, v, attention_mask)
    return attn.to_out(torch.cat([attended, attn.mlp_act_fn(projected[..., width:])], -1))


def _swiglu(layer: Any, x: Tensor) -> Tensor | Decline:
    if type(layer.gate_fn) is not nn.SiLU or is_hooked(layer.gate_fn):
        return Decline("another gate, or a hook on it")
    gate, up = x.chunk(2, -1)
    return ops.activation(gate, "silu", up=up)


def _sample(cls: Any, sizes: SampleSizes) -> shared.Sample:
    names = {"temb_mod": 3} if "Single" in cls.__name__ else {"temb_mod_img": 6, "temb_mod_txt": 6}
    given = sizes.streams() | {name: 0.3 * sizes.normal(1, count * sizes.width) for name, count in names.items()}
    given["image_rotary_emb"] = sizes.tables(sizes.words + sizes.tokens)
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def recipe(cls: type) -> Recipe:
    flux2 = library_of(cls)
    if "Single" in cls.__name__:
        block = shared.block_step(cls, _single_block, "norm", "attn")
        layer, processor = flux2.Flux2ParallelSelfAttention, flux2.Flux2ParallelSelfAttnProcessor
        attention = replace(
            shared.attention_step(layer, _attention_beside_mlp, processor),
            reads=("processor", "inner_dim", "head_dim", "mlp_hidden_dim", "mlp_mult_factor"),
            children=("to_qkv_mlp_proj", "mlp_act_fn", "norm_q", "norm_k", "to_out"),
            optional_children=(),
        )
    else:
        block = shared.block_step(cls, _double_block, "norm1 norm1_context norm2 norm2_context", "attn ff ff_context")
        attention = shared.attention_step(flux2.Flux2Attention, shared.flux_attention, flux2.Flux2AttnProcessor)
        attention = replace(attention, reads=(*attention.reads, "add_q_proj"))  # only with text is it Flux's
    swiglu = Step("SwiGLU", flux2.Flux2SwiGLU, _swiglu, children=("gate_fn",))
    return shared.block_recipe(cls, _sample, block, attention, swiglu)
