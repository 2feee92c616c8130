"""diffusers' Flux: blocks with a text and an image stream, then blocks with one; QK-norm by head; interleaved RoPE."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching import _dit as shared
from kinetrope.integrations.patching._dit import Tables
from kinetrope.integrations.patching._sizes import Sizes
from kinetrope.integrations.patching._step import Call, Decline, Family, Step


def _double_block(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    block, image, text = call.module, hidden_states, encoder_hidden_states
    image_in, *image_vectors = block.norm1(image, emb=temb)
    text_in, *text_vectors = block.norm1_context(text, emb=temb)
    image_out, text_out, *ip_adapter = block.attn(
        hidden_states=image_in,
        encoder_hidden_states=text_in,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = shared.finish_stream(image, image_out, image_vectors, block.norm2, block.ff)
    text = shared.finish_stream(text, text_out, text_vectors, block.norm2_context, block.ff_context)
    return shared.saturate(text), image + ip_adapter[0] if ip_adapter else image


def _single_block(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    block, words = call.module, encoder_hidden_states.shape[1]
    x = torch.cat([encoder_hidden_states, hidden_states], 1)
    y, gate = block.norm(x, emb=temb)
    expanded = block.act_mlp(block.proj_mlp(y))
    attended = block.attn(hidden_states=y, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    x = shared.saturate(ops.gated_residual(x, block.proj_out(torch.cat([attended, expanded], -1)), gate))
    return x[:, :words], x[:, words:]


def _attention(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables | None = None,
    **kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor] | Decline:
    attn, text = call.module, encoder_hidden_states
    if reason := (
        shared.attention_obstacle(call, image_rotary_emb, kwargs)
        or ((text is None) != (attn.added_kv_proj_dim is None) and "another number of streams")
        or shared.streams_obstacle(attn, text is not None)
    ):
        return Decline(reason)

    # The tables have the text first.
    words, device = 0 if text is None else text.shape[1], hidden_states.device
    image_tables = shared.halved(image_rotary_emb, device, slice(words, None))
    image_qkv = shared.project_stream(attn, hidden_states, image_tables, fusable=True)
    if text is None:
        return shared.attend(attn, *image_qkv, attention_mask)
    text_tables = shared.halved(image_rotary_emb, device, slice(words))
    text_qkv = shared.project_stream(attn, text, text_tables, added=True, fusable=True)
    return shared.attend_jointly(attn, text_qkv, image_qkv, attention_mask)


def _miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
    sizes = {"in_channels": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (2, 2, 4)}
    model = flux.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2, **sizes
    )
    inputs = [torch.randn(shape).double() for shape in ((1, 5, 4), (1, 3, 4), (1, 4), (1,), (5, 3), (3, 3))]
    return shared.on_native_attention(model, lambda: model(*inputs)[0])


def _sample(cls: Any, sizes: Sizes) -> tuple[nn.Module, dict[str, Any]]:
    given = {"temb": sizes.normal(1, sizes.width), "image_rotary_emb": sizes.tables(sizes.words + sizes.tokens)}
    return cls(sizes.width, sizes.heads, sizes.head_dim), sizes.streams() | given


def family(cls: type) -> Family:
    mlps = "norm1 norm1_context attn ff ff_context"
    double = shared.block_step(flux.FluxTransformerBlock, _double_block, "norm2 norm2_context", mlps)
    children = ("norm", "proj_mlp", "act_mlp", "attn", "proj_out")
    single = Step("gated residual", flux.FluxSingleTransformerBlock, _single_block, children=children, required=False)
    attention = shared.attention_step(flux.FluxAttention, _attention, flux.FluxAttnProcessor)
    # A pruned model may have only one kind of block.
    found = Family(
        (*shared.ADALN_ZERO, replace(double, required=False), single, attention, shared.FINAL_ADALN), _miniature
    )
    return found if cls is flux.FluxTransformer2DModel else found.for_a_block(partial(_sample, cls))
