"""diffusers' Flux: blocks with a text and an image stream, then blocks with one; QK-norm by head; interleaved RoPE."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor

from kinetrope.integrations.patching._layers import CosSin
from kinetrope.integrations.patching._step import Miniature, Recipe, Step, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes

_PARAMETERS = f"{blocks.STREAMS} temb image_rotary_emb joint_attention_kwargs"


def two_streams(block: Any, image: Tensor, text: Tensor, tembs: Sequence[Tensor], **options: Any) -> tuple[Tensor, ...]:
    each = zip((block.norm1, block.norm1_context), (image, text), tembs, strict=True)
    modulated = [blocks.adaln_zero(norm, x, temb, block.attn) for norm, x, temb in each]
    image, text, *ip_adapter = blocks.finish_streams(block, image, text, modulated, **options)
    return blocks.saturate(text), image + ip_adapter[0] if ip_adapter else image


def one_stream(block: Any, x: Tensor, temb: Tensor, **options: Any) -> Tensor:
    y, gate = blocks.adaln_zero(block.norm, x, temb, block.attn, block.proj_mlp)
    return blocks.saturate(blocks.beside_attention(block, x, y, gate, block.attn(hidden_states=y, **options)))


@taking(_PARAMETERS)
def _double_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, options: Any) -> Any:
    return two_streams(block, image, text, (temb, temb), image_rotary_emb=tables, **options or {})


@taking(_PARAMETERS)
def _single_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, options: Any) -> Any:
    x = one_stream(block, torch.cat([text, image], 1), temb, image_rotary_emb=tables, **options or {})
    return x[:, : text.shape[1]], x[:, text.shape[1] :]


def steps(double: Any, run_double: Any, single: Any, run_single: Any) -> tuple[Step, ...]:
    """A pruned model may have only one kind of block."""
    mlps, children = "norm1 norm1_context attn ff ff_context", ("norm", "proj_mlp", "act_mlp", "attn", "proj_out")
    first = blocks.step(double, run_double, "norm2 norm2_context", mlps, required=False)
    second = Step("gated residual", single, run_single, children=children, required=False)
    return first, second, attention.step(flux.FluxAttention, attention.flux_attention, flux.FluxAttnProcessor)


def _miniature() -> Miniature:
    sizes = {"in_channels": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (2, 2, 4)}
    sizes |= {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2}
    model = flux.FluxTransformer2DModel(**sizes)
    inputs = [torch.randn(shape).double() for shape in ((1, 5, 4), (1, 3, 4), (1, 4), (1,), (5, 3), (3, 3))]
    return model, lambda: model(*inputs)[0]


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    given = {"temb": sizes.normal(1, sizes.width), "image_rotary_emb": sizes.tables(sizes.words + sizes.tokens)}
    return cls(sizes.width, sizes.heads, sizes.head_dim), sizes.streams() | given


def recipe(cls: type) -> Recipe:
    own = steps(flux.FluxTransformerBlock, _double_block, flux.FluxSingleTransformerBlock, _single_block)
    return blocks.recipe(cls, _sample, *blocks.ADALN_ZERO, *own, blocks.FINAL_ADALN, miniature=_miniature)
