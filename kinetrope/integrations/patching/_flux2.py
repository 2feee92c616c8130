"""diffusers' Flux2: modulation that all blocks share, SwiGLU, and single blocks with one projection for everything."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.patching import _dit as shared
from kinetrope.integrations.patching._dit import Tables, folded
from kinetrope.integrations.patching._layers import in_heads
from kinetrope.integrations.patching._sizes import Sizes
from kinetrope.integrations.patching._step import Call, Decline, Family, Step, library_of


def _double_block(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    block, image, text = call.module, hidden_states, encoder_hidden_states
    image_shift, image_scale, *image_vectors = temb_mod_img.chunk(6, -1)
    text_shift, text_scale, *text_vectors = temb_mod_txt.chunk(6, -1)
    image_out, text_out = block.attn(
        hidden_states=ops.adaln(image, image_scale, image_shift, **folded(block.norm1)),
        encoder_hidden_states=ops.adaln(text, text_scale, text_shift, **folded(block.norm1_context)),
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = shared.finish_stream(image, image_out, image_vectors, block.norm2, block.ff)
    text = shared.finish_stream(text, text_out, text_vectors, block.norm2_context, block.ff_context)
    return shared.saturate(text), image


def _single_block(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    block, x, words = call.module, hidden_states, text_seq_len
    if encoder_hidden_states is not None:
        x, words = torch.cat([encoder_hidden_states, x], 1), encoder_hidden_states.shape[1]
    shift, scale, gate = temb_mod.chunk(3, -1)
    y = ops.adaln(x, scale, shift, **folded(block.norm))
    y = block.attn(hidden_states=y, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    x = shared.saturate(ops.gated_residual(x, y, gate))
    return (x[:, :words], x[:, words:]) if split_hidden_states else x


def _joint_attention(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor] | Decline:
    attn, image, text, tables = call.module, hidden_states, encoder_hidden_states, image_rotary_emb
    if reason := (
        shared.attention_obstacle(call, tables, kwargs)
        or (text is None and "no text stream")
        or shared.streams_obstacle(attn, True)
    ):
        return Decline(reason)
    rows = slice(text.shape[1], None), slice(text.shape[1])
    image_qkv = shared.project_stream(attn, image, shared.halved(tables, image.device, rows[0]), fusable=True)
    text_qkv = shared.project_stream(attn, text, shared.halved(tables, image.device, rows[1]), added=True, fusable=True)
    return shared.attend_jointly(attn, text_qkv, image_qkv, attention_mask)


def _attention_beside_mlp(
    call: Call,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables | None = None,
    **kwargs: Any,
) -> Tensor | Decline:
    attn = call.module
    if reason := shared.attention_obstacle(call, image_rotary_emb, kwargs) or shared.streams_obstacle(attn, False):
        return Decline(reason)
    projected, own = attn.to_qkv_mlp_proj(hidden_states), 3 * attn.inner_dim
    # Under tensor parallelism this rank has a share of each part.
    width = projected.shape[-1] * own // (own + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    q, k, v = in_heads(projected[..., :width].chunk(3, -1), attn.head_dim)
    q, k = shared.norm_and_rotate(
        q, k, attn.norm_q, attn.norm_k, shared.halved(image_rotary_emb, q.device), interleaved=True
    )
    attended = shared.attend(attn, q, k, v, attention_mask)
    return attn.to_out(torch.cat([attended, attn.mlp_act_fn(projected[..., width:])], -1))


def _swiglu(call: Call, x: Tensor) -> Tensor | Decline:
    if type(call.module.gate_fn) is not nn.SiLU or is_hooked(call.module.gate_fn):
        return Decline("another gate, or a hook on it")
    gate, up = x.chunk(2, -1)
    return ops.activation(gate, "silu", up=up)


def _sample(cls: Any, sizes: Sizes) -> tuple[nn.Module, dict[str, Any]]:
    names = {"temb_mod": 3} if "Single" in cls.__name__ else {"temb_mod_img": 6, "temb_mod_txt": 6}
    given = sizes.streams() | {name: 0.3 * sizes.normal(1, count * sizes.width) for name, count in names.items()}
    given["image_rotary_emb"] = sizes.tables(sizes.words + sizes.tokens)
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def family(cls: type) -> Family:
    flux2 = library_of(cls)
    if "Single" in cls.__name__:
        block = shared.block_step(cls, _single_block, "norm", "attn")
        attention = Step(
            shared.ATTENTION,
            flux2.Flux2ParallelSelfAttention,
            _attention_beside_mlp,
            reads=("processor", "inner_dim", "head_dim", "mlp_hidden_dim", "mlp_mult_factor"),
            children=("to_qkv_mlp_proj", "mlp_act_fn", "norm_q", "norm_k", "to_out"),
            processors=(flux2.Flux2ParallelSelfAttnProcessor,),
        )
    else:
        block = shared.block_step(cls, _double_block, "norm1 norm1_context norm2 norm2_context", "attn ff ff_context")
        attention = shared.attention_step(flux2.Flux2Attention, _joint_attention, flux2.Flux2AttnProcessor)
    swiglu = Step("SwiGLU", flux2.Flux2SwiGLU, _swiglu, children=("gate_fn",))
    return shared.block_family([block, attention, swiglu], partial(_sample, cls))
