"""diffusers' MiniMax H3: RMS norms modulated by a table row for each token; half-split RoPE on part of each head."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.modeling_utils import get_parameter_dtype
from diffusers.models.transformers import transformer_minimax_h3 as h3
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching import _dit as shared
from kinetrope.integrations.patching._dit import Tables, folded
from kinetrope.integrations.patching._layers import in_heads
from kinetrope.integrations.patching._sizes import Sizes
from kinetrope.integrations.patching._step import Call, Decline, Family


def _block(
    call: Call,
    hidden_states: Tensor,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: Tables | None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    block, x, index = call.module, hidden_states, adaln_indices
    # Called as a module, and its weights never read, so that a cache can stand in for it.
    shift, scale, *vectors = block.adaln_proj(temb)
    attended = block.attn(ops.adaln(x, scale, shift, index=index, **folded(block.norm1)), rotary_emb, attention_mask)
    return shared.finish_stream(x, attended, vectors, block.norm2, block.ff, index)


def _attention(
    call: Call, hidden_states: Tensor, rotary_emb: Tables | None = None, attention_mask: Tensor | None = None
) -> Tensor | Decline:
    attn, x = call.module, hidden_states
    if reason := shared.attention_obstacle(call, rotary_emb) or shared.qk_obstacle(attn.norm_q, attn.norm_k):
        return Decline(reason)

    projected = attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else (attn.to_q(x), attn.to_k(x), attn.to_v(x))
    q, k, v = in_heads(projected, attn.head_dim)
    # Each table holds its angles, and then the same again. The text refiner has none.
    tables = None if rotary_emb is None else [table.chunk(2, -1)[0] for table in rotary_emb]
    q, k = shared.norm_and_rotate(q, k, attn.norm_q, attn.norm_k, tables, interleaved=False)
    return shared.project_out(attn, shared.attend(attn, q, k, v, attention_mask))


def _final_adaln(call: Call, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
    layer = call.module
    shift, scale = layer.linear(F.silu(temb).to(get_parameter_dtype(layer.linear))).chunk(2, -1)
    return ops.adaln(hidden_states, scale, shift, index=timestep_indices, **folded(layer.norm))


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


def _sample(sizes: Sizes) -> tuple[nn.Module, dict[str, Any]]:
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


def family(cls: type) -> Family:
    found = Family(_STEPS, _miniature)
    return found if cls is h3.MiniMaxH3Transformer3DModel else found.for_a_block(_sample)
