"""diffusers' Wan: modulation in float32, by sample or by token; QK-norm across all heads; interleaved RoPE."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.transformers import transformer_wan as wan
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching import _dit as shared
from kinetrope.integrations.patching._dit import Tables, folded
from kinetrope.integrations.patching._layers import in_heads
from kinetrope.integrations.patching._step import Call, Family, Step

_TEXT_TOKENS = 512  # in image-to-video, whatever comes before them in the context is the picture


def _block(
    call: Call, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Tables | None
) -> Tensor:
    block, x = call.module, hidden_states
    cross_norm = type(block.norm2) is not nn.Identity
    if reason := shared.norm_obstacle(block.norm1, block.norm3, *([block.norm2] if cross_norm else [])):
        return call.fall_back(reason, x, encoder_hidden_states, temb, rotary_emb)

    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = (block.scale_shift_table + temb.float()).unbind(-2)
    attended = block.attn1(ops.adaln(x, scale, shift, **folded(block.norm1)), None, None, rotary_emb)
    if cross_norm:
        x, y = ops.residual_adaln(x, attended, gate, **folded(block.norm2))
    else:
        x = ops.gated_residual(x, attended, gate)
        y = block.norm2(x)
    attended = block.attn2(y, encoder_hidden_states, None, None)
    x, y = ops.residual_adaln(x, attended, None, ffn_scale, ffn_shift, **folded(block.norm3))
    return ops.gated_residual(x, block.ffn(y), ffn_gate)


def _attention(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    rotary_emb: Tables | None = None,
    **kwargs: Any,
) -> Tensor:
    attn, context = call.module, encoder_hidden_states
    if reason := (
        shared.attention_obstacle(call, rotary_emb, kwargs)
        or shared.qk_obstacle(attn.norm_q, attn.norm_k)
        or (attn.add_k_proj is not None and shared.qk_obstacle(attn.norm_q, attn.norm_added_k))
    ):
        return call.fall_back(reason, hidden_states, context, attention_mask, rotary_emb, **kwargs)

    picture = None
    if attn.add_k_proj is not None:
        split = context.shape[1] - _TEXT_TOKENS
        picture, context = context[:, :split], context[:, split:]
    projected = _project(attn, hidden_states, hidden_states if context is None else context)
    q, k, v = (x.unflatten(-1, (attn.heads, -1)) for x in projected)
    # The tables are [1,S,1,D], with each angle twice in a row.
    tables = None if rotary_emb is None else (rotary_emb[0][:, :, 0, 0::2], rotary_emb[1][:, :, 0, 1::2])
    q, k = shared.norm_and_rotate(q, k, attn.norm_q, attn.norm_k, tables, interleaved=True, over="token")
    out = shared.attend(attn, q, k, v, attention_mask)
    if picture is not None:
        k, v = in_heads(_project_picture(attn, picture), q.shape[-1])
        out = out + shared.attend(attn, q, shared.rms(k, attn.norm_added_k, "token"), v)
    return shared.project_out(attn, out)


def _project(attn: Any, x: Tensor, context: Tensor) -> Sequence[Tensor]:
    if not attn.fused_projections:
        return attn.to_q(x), attn.to_k(context), attn.to_v(context)
    return (attn.to_q(x), *attn.to_kv(context).chunk(2, -1)) if attn.is_cross_attention else attn.to_qkv(x).chunk(3, -1)


def _project_picture(attn: Any, picture: Tensor) -> Sequence[Tensor]:
    if attn.fused_projections:
        return attn.to_added_kv(picture).chunk(2, -1)
    return attn.add_k_proj(picture), attn.add_v_proj(picture)


def _miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
    sizes = {"in_channels": 2, "out_channels": 2, "text_dim": 4, "freq_dim": 4, "ffn_dim": 8, "image_dim": 4}
    model = wan.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, num_layers=1, added_kv_proj_dim=24, rope_max_seq_len=4, **sizes
    )
    video, text, picture = (torch.randn(shape).double() for shape in ((1, 2, 2, 4, 4), (1, _TEXT_TOKENS, 4), (1, 3, 4)))
    timesteps = torch.rand(1), torch.rand(1, 8)  # for the sample, and for each token
    return shared.on_native_attention(model), lambda: torch.cat([model(video, t, text, picture)[0] for t in timesteps])


_STEPS = (
    Step(
        shared.BLOCK,
        (wan.WanTransformerBlock,),
        _block,
        reads=("scale_shift_table",),
        children=("norm1", "attn1", "norm2", "attn2", "norm3", "ffn"),
    ),
    shared.AttentionStep(
        shared.ATTENTION,
        (wan.WanAttention,),
        _attention,
        reads=("processor", "heads", "fused_projections", "is_cross_attention", "add_k_proj"),
        children=("to_q", "to_k", "to_v", "to_out", "norm_q", "norm_k"),
        optional_children=("add_k_proj", "add_v_proj", "norm_added_k", "to_qkv", "to_kv", "to_added_kv"),
        processor=wan.WanAttnProcessor,
    ),
)

FAMILIES = {wan.WanTransformer3DModel: Family(_STEPS, _miniature)}
