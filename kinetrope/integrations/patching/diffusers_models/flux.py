"""diffusers' Flux: blocks with a text and an image stream, then blocks with one; QK-norm by head; interleaved RoPE."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching._layers import CosSin
from kinetrope.integrations.patching._step import Recipe, Step
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.samples import SampleSizes


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: CosSin | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    image, text, options = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
    modulated = block.norm1(image, emb=temb), block.norm1_context(text, emb=temb)
    image, text, *ip_adapter = shared.finish_streams(
        block, image, text, modulated, image_rotary_emb=image_rotary_emb, **options
    )
    return shared.saturate(text), image + ip_adapter[0] if ip_adapter else image


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: CosSin | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    words = encoder_hidden_states.shape[1]
    x = torch.cat([encoder_hidden_states, hidden_states], 1)
    y, gate = block.norm(x, emb=temb)
    expanded = block.act_mlp(block.proj_mlp(y))
    attended = block.attn(hidden_states=y, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}))
    x = shared.saturate(ops.gated_residual(x, block.proj_out(torch.cat([attended, expanded], -1)), gate))
    return x[:, :words], x[:, words:]


def _miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
    sizes = {"in_channels": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (2, 2, 4)}
    model = flux.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2, **sizes
    )
    inputs = [torch.randn(shape).double() for shape in ((1, 5, 4), (1, 3, 4), (1, 4), (1,), (5, 3), (3, 3))]
    return shared.on_native_attention(model, lambda: model(*inputs)[0])


def _sample(cls: Any, sizes: SampleSizes) -> shared.Sample:
    given = {"temb": sizes.normal(1, sizes.width), "image_rotary_emb": sizes.tables(sizes.words + sizes.tokens)}
    return cls(sizes.width, sizes.heads, sizes.head_dim), sizes.streams() | given


def recipe(cls: type) -> Recipe:
    mlps = "norm1 norm1_context attn ff ff_context"
    double = shared.block_step(flux.FluxTransformerBlock, _double_block, "norm2 norm2_context", mlps)
    children = ("norm", "proj_mlp", "act_mlp", "attn", "proj_out")
    single = Step("gated residual", flux.FluxSingleTransformerBlock, _single_block, children=children, required=False)
    attention = shared.attention_step(flux.FluxAttention, shared.flux_attention, flux.FluxAttnProcessor)
    # A pruned model may have only one kind of block.
    steps = *shared.ADALN_ZERO, replace(double, required=False), single, attention, shared.FINAL_ADALN
    found = Recipe(steps, _miniature)
    return found if cls is flux.FluxTransformer2DModel else found.for_a_block(partial(_sample, cls))
