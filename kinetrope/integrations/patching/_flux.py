"""diffusers' Flux: blocks with a text and an image stream, then blocks with one; QK-norm by head; interleaved RoPE."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching import _dit as shared
from kinetrope.integrations.patching._dit import Tables, folded
from kinetrope.integrations.patching._layers import in_heads
from kinetrope.integrations.patching._step import Call, Family, Step


def _modulate(layer: Any, x: Tensor, emb: Tensor | None, vectors: int) -> tuple[Tensor, ...]:
    """The first two vectors modulate x. The block gets the others."""
    shift, scale, *others = layer.linear(layer.silu(emb)).chunk(vectors, 1)
    return ops.adaln(x, scale, shift, **folded(layer.norm)), *others


def _double_adaln(
    call: Call,
    x: Tensor,
    timestep: Tensor | None = None,
    class_labels: Tensor | None = None,
    hidden_dtype: torch.dtype | None = None,
    emb: Tensor | None = None,
) -> tuple[Tensor, ...]:
    layer = call.module
    if reason := shared.norm_obstacle(layer.norm) or (layer.emb is not None and "its own timestep embedding"):
        return call.fall_back(reason, x, timestep, class_labels, hidden_dtype, emb)
    return _modulate(layer, x, emb, 6)


def _single_adaln(call: Call, x: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
    if reason := shared.norm_obstacle(call.module.norm):
        return call.fall_back(reason, x, emb)
    return _modulate(call.module, x, emb, 3)


def _double_block(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Tables | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    block, image, text = call.module, hidden_states, encoder_hidden_states
    if reason := shared.norm_obstacle(block.norm2, block.norm2_context):
        return call.fall_back(reason, image, text, temb, image_rotary_emb, joint_attention_kwargs)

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
) -> Tensor | tuple[Tensor, Tensor]:
    attn, text = call.module, encoder_hidden_states
    if reason := (
        shared.attention_obstacle(call, image_rotary_emb, kwargs)
        or ((text is None) != (attn.added_kv_proj_dim is None) and "another number of streams")
        or shared.qk_obstacle(attn.norm_q, attn.norm_k)
        or (text is not None and shared.qk_obstacle(attn.norm_added_q, attn.norm_added_k))
    ):
        return call.fall_back(reason, hidden_states, text, attention_mask, image_rotary_emb, **kwargs)

    def prepare(projected: Any, q_norm: nn.Module, k_norm: nn.Module, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = in_heads(projected, attn.head_dim)
        # The tables are [S,D], text first, with each angle twice in a row.
        tables = None if image_rotary_emb is None else [table[rows, ::2].to(q.device) for table in image_rotary_emb]
        return *shared.norm_and_rotate(q, k, q_norm, k_norm, tables, interleaved=True), v

    words = 0 if text is None else text.shape[1]
    image_qkv = prepare(shared.project_qkv(attn, hidden_states), attn.norm_q, attn.norm_k, slice(words, None))
    if text is None:
        return shared.attend(attn, *image_qkv, attention_mask)
    if attn.fused_projections:
        projected = attn.to_added_qkv(text).chunk(3, -1)
    else:
        projected = attn.add_q_proj(text), attn.add_k_proj(text), attn.add_v_proj(text)
    text_qkv = prepare(projected, attn.norm_added_q, attn.norm_added_k, slice(words))
    return shared.attend_jointly(attn, text_qkv, image_qkv, attention_mask)


def _miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
    sizes = {"in_channels": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4, "axes_dims_rope": (2, 2, 4)}
    model = flux.FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, attention_head_dim=8, num_attention_heads=2, **sizes
    )
    inputs = [torch.randn(shape).double() for shape in ((1, 5, 4), (1, 3, 4), (1, 4), (1,), (5, 3), (3, 3))]
    return shared.on_native_attention(model), lambda: model(*inputs)[0]


_ADALN = ("silu", "linear", "norm")
_TEXT_STREAM = ("add_q_proj", "add_k_proj", "add_v_proj", "norm_added_q", "norm_added_k", "to_add_out")

# A pruned model may have only one kind of block.
_STEPS = (
    Step("AdaLN", (AdaLayerNormZero,), _double_adaln, reads=("emb",), children=_ADALN, required=False),
    Step("AdaLN", (AdaLayerNormZeroSingle,), _single_adaln, children=_ADALN, required=False),
    Step(
        shared.BLOCK,
        (flux.FluxTransformerBlock,),
        _double_block,
        children=("norm1", "norm1_context", "attn", "norm2", "ff", "norm2_context", "ff_context"),
        required=False,
    ),
    Step(
        "gated residual",
        (flux.FluxSingleTransformerBlock,),
        _single_block,
        children=("norm", "proj_mlp", "act_mlp", "attn", "proj_out"),
        required=False,
    ),
    shared.AttentionStep(
        shared.ATTENTION,
        (flux.FluxAttention,),
        _attention,
        reads=("processor", "head_dim", "fused_projections", "added_kv_proj_dim"),
        children=("to_q", "to_k", "to_v", "norm_q", "norm_k"),
        optional_children=("to_out", "to_qkv", "to_added_qkv", *_TEXT_STREAM),
        processor=flux.FluxAttnProcessor,
    ),
    shared.FINAL_ADALN,
)

FAMILIES = {flux.FluxTransformer2DModel: Family(_STEPS, _miniature)}
