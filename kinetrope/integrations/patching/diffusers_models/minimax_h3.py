"""diffusers' MiniMax H3: RMS norms modulated by a table row for each token; half-split RoPE on part of each head."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.modeling_utils import get_parameter_dtype
from diffusers.models.transformers import transformer_minimax_h3 as h3
from torch import Tensor

from kinetrope.integrations._layers import CosSin
from kinetrope.integrations.patching._step import Miniature, Recipe, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


@taking("hidden_states temb adaln_indices rotary_emb attention_mask")
def _block(block: Any, x: Tensor, temb: Tensor, index: Tensor, tables: CosSin | None, mask: Tensor | None) -> Tensor:
    # Called as a module, and its weights never read, so that a cache can stand in for it.
    y, *vectors = blocks.modulate(x, block.adaln_proj(temb), block.norm1, block.attn, index=index)
    return blocks.finish(x, block.attn(y, tables, mask), vectors, block.norm2, block.ff, index)


@taking("hidden_states rotary_emb attention_mask")
def _attention(attn: Any, x: Any, tables: CosSin | None, mask: Tensor | None) -> Tensor:
    # Each table holds its angles, and then the same again. The text refiner has none.
    tables = tables and [table.chunk(2, -1)[0] for table in tables]
    q, k, v = attention.project(attn, x, tables, fusable=True, halves=True)
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def _final_adaln(layer: Any, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
    vectors = layer.linear(F.silu(temb).to(get_parameter_dtype(layer.linear))).chunk(2, -1)
    return blocks.modulate(hidden_states, vectors, layer.norm, index=timestep_indices)[0]


def _miniature() -> Miniature:
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "rope_freq_dim": 1, "hidden_size": 12, "ffn_dim": 8}
    time = {"freq_dim": 4, "time_embed_hidden_dim": 4, "time_embed_dim": 4}
    widths = {"in_channels": 1, "audio_in_channels": 4, "text_dim": 4}
    model = h3.MiniMaxH3Transformer3DModel(num_layers=1, num_refiner_layers=1, **widths, **heads, **time)
    tokens = torch.arange(6)  # two each of video, text and audio, at two timesteps
    video, text, audio = tokens.chunk(3)
    inputs = *torch.randn(3, 1, 2, 4), torch.rand(2), tokens % 2, tokens // 2, torch.randn(6, 3), video, audio, text
    return model, lambda: torch.cat(model(*inputs, return_dict=False))


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    """For a block that is given, since its widths do not follow from its heads."""
    block, tokens = sizes.block, sizes.tokens
    x = sizes.normal(1, tokens, block.attn.to_q.in_features)
    return block, {
        "hidden_states": x,
        "temb": sizes.normal(2, block.adaln_proj.linear.in_features, dtype=torch.float32),
        # Two timesteps of three modalities, each in one run as a packed sequence has them.
        "adaln_indices": torch.arange(tokens, device=x.device) * 6 // tokens,
        "rotary_emb": [table[:, : 3 * sizes.head_dim // 8].repeat(1, 2) for table in sizes.tables(tokens, twice=False)],
    }


def recipe(cls: type) -> Recipe:
    block = blocks.step(h3.MiniMaxH3TransformerBlock, _block, "norm1 norm2", "adaln_proj attn ff")
    attend = attention.step(h3.MiniMaxH3Attention, _attention, h3.MiniMaxH3AttnProcessor)
    final = blocks.adaln_step(h3.MiniMaxH3AdaLayerNormOut, _final_adaln, "linear", "final AdaLN")
    return blocks.recipe(cls, _sample, block, attend, final, miniature=_miniature)
