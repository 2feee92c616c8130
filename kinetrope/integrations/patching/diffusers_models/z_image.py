"""diffusers' Z-Image: an RMS norm before and after each branch, scales with no shifts, and complex RoPE tables."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._step import Decline, Recipe, Step, library_of
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.diffusers_models._shared import folded
from kinetrope.integrations.patching.samples import SampleSizes


def _block(
    block: Any,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor | None,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor:
    index, scale, gate, ffn_scale, ffn_gate = None, None, None, None, None
    if block.modulation:
        if noise_mask is None:
            table = block.adaLN_modulation(adaln_input)
        else:
            table = torch.cat([block.adaLN_modulation(adaln_noisy), block.adaLN_modulation(adaln_clean)])
            index = torch.arange(len(x), device=x.device)[:, None] + len(x) * (noise_mask != 1)
        scale, gate, ffn_scale, ffn_gate = table.chunk(4, 1)
        gate, ffn_gate = gate.tanh(), ffn_gate.tanh()
    y = ops.adaln(x, scale, index=index, **folded(block.attention_norm1))
    y = ops.adaln(block.attention(y, attention_mask=attn_mask, freqs_cis=freqs_cis), **folded(block.attention_norm2))
    x, y = ops.residual_adaln(x, y, gate, ffn_scale, index=index, **folded(block.ffn_norm1))
    return ops.gated_residual(x, ops.adaln(block.feed_forward(y), **folded(block.ffn_norm2)), ffn_gate, index=index)


def _attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **cross_attention_kwargs: Any,
) -> Tensor | Decline:
    mask, turns = attention_mask, cross_attention_kwargs.pop("freqs_cis", None)
    tables = None if turns is None else torch.view_as_real(turns).unbind(-1)
    if reason := shared.attention_obstacle(attn, tables, cross_attention_kwargs):
        return Decline(reason)
    mask = mask[:, None, None] if mask is not None and mask.dim() == 2 else mask
    return shared.project_out(attn, shared.attend(attn, *shared.project_stream(attn, hidden_states, tables), mask))


def _swiglu(mlp: Any, x: Tensor) -> Tensor:
    return mlp.w2(ops.activation(mlp.w1(x), "silu", up=mlp.w3(x)))


def _sample(cls: Any, sizes: SampleSizes) -> shared.Sample:
    block = cls(0, sizes.width, sizes.heads, sizes.heads, 1e-5, True)
    x, embedding = sizes.normal(1, sizes.tokens, sizes.width), sizes.normal(1, block.adaLN_modulation[0].in_features)
    turns = torch.complex(*sizes.tables(1, sizes.tokens, twice=False))
    return block, {"x": x, "attn_mask": None, "freqs_cis": turns, "adaln_input": embedding}


def recipe(cls: type) -> Recipe:
    z_image, norms = library_of(cls), "attention_norm1 attention_norm2 ffn_norm1 ffn_norm2"
    block = shared.block_step(cls, _block, norms, "attention feed_forward", "modulation")
    steps = (
        replace(block, optional_children=("adaLN_modulation",)),
        shared.attention_step(z_image.Attention, _attention, z_image.ZSingleStreamAttnProcessor),
        Step("SwiGLU", z_image.FeedForward, _swiglu, children=("w1", "w2", "w3")),
    )
    return shared.block_recipe(cls, _sample, *steps)
