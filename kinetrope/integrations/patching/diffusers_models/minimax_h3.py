"""diffusers' MiniMax H3: RMS norms modulated by a table row for each token; half-split RoPE on part of each head."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.modeling_utils import get_parameter_dtype
from diffusers.models.transformers import transformer_minimax_h3 as h3
from torch import Tensor, nn

from kinetrope.integrations.patching._layers import CosSin
from kinetrope.integrations.patching._step import Decline, Recipe
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.samples import SampleSizes


def _block(
    block: Any,
    hidden_states: Tensor,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: CosSin | None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    # Called as a module, and its weights never read, so that a cache can stand in for it.
    y, *vectors = shared.modulate(hidden_states, block.adaln_proj(temb), block.norm1, adaln_indices)
    attended = block.attn(y, rotary_emb, attention_mask)
    return shared.finish_stream(hidden_states, attended, vectors, block.norm2, block.ff, adaln_indices)


def _attention(
    attn: Any, hidden_states: Tensor, rotary_emb: CosSin | None = None, attention_mask: Tensor | None = None
) -> Tensor | Decline:
    if reason := shared.attention_obstacle(attn, rotary_emb):
        return Decline(reason)
    # Each table holds its angles, and then the same again. The text refiner has none.
    tables = None if rotary_emb is None else [table.chunk(2, -1)[0] for table in rotary_emb]
    q, k, v = shared.project_stream(attn, hidden_states, tables, fusable=True, interleaved=False)
    return shared.project_out(attn, shared.attend(attn, q, k, v, attention_mask))


def _final_adaln(layer: Any, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
    vectors = layer.linear(F.silu(temb).to(get_parameter_dtype(layer.linear))).chunk(2, -1)
    return shared.modulate(hidden_states, vectors, layer.norm, timestep_indices)[0]


def _miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
    heads = {"num_attention_heads": 2, "attention_head_dim": 8, "rope_freq_dim": 1, "hidden_size": 12, "ffn_dim": 8}
    time = {"freq_dim": 4, "time_embed_hidden_dim": 4, "time_embed_dim": 4}
    model = h3.MiniMaxH3Transformer3DModel(
        num_layers=1, num_refiner_layers=1, in_channels=1, audio_in_channels=4, text_dim=4, **heads, **time
    )
    tokens = torch.arange(6)  # two each of video, text and audio, at two timesteps
    video, text, audio = tokens.chunk(3)
    inputs = *torch.randn(3, 1, 2, 4), torch.rand(2), tokens % 2, tokens // 2, torch.randn(6, 3), video, audio, text
    return shared.on_native_attention(model, lambda: torch.cat(model(*inputs, return_dict=False)))


_STEPS = (
    shared.block_step(h3.MiniMaxH3TransformerBlock, _block, "norm1 norm2", "adaln_proj attn ff"),
    shared.attention_step(h3.MiniMaxH3Attention, _attention, h3.MiniMaxH3AttnProcessor),
    shared.final_step(h3.MiniMaxH3AdaLayerNormOut, _final_adaln, "linear"),
)


def _sample(sizes: SampleSizes) -> shared.Sample:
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
    found = Recipe(_STEPS, _miniature)
    return found if cls is h3.MiniMaxH3Transformer3DModel else found.for_a_block(_sample)
