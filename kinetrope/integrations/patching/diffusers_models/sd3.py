"""diffusers' SD3 and 3.5: two streams with the text last, no RoPE, and in some blocks a second attention."""

from typing import Any

from torch import Tensor

from kinetrope import ops
from kinetrope.integrations import diffusers_internals
from kinetrope.integrations.patching._step import Decline, Recipe, library_of
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.diffusers_models._shared import folded
from kinetrope.integrations.patching.samples import SampleSizes


def _dual_adaln(layer: Any, hidden_states: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
    *first, shift, scale, gate = shared.adaln_zero(layer, hidden_states, emb, 9)
    return *first, ops.adaln(hidden_states, scale, shift, **folded(layer.norm)), gate


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    joint_attention_kwargs: dict[str, Any] | None = None,
) -> tuple[Tensor | None, Tensor] | Decline:
    image, text, options = hidden_states, encoder_hidden_states, joint_attention_kwargs or {}
    if diffusers_internals.is_chunked(block):
        return Decline("a chunked MLP")
    image_in, *vectors = block.norm1(image, emb=temb)
    last = block.context_pre_only  # nothing reads the last block's text
    text_in, *text_vectors = [block.norm1_context(text, temb)] if last else block.norm1_context(text, emb=temb)
    image_out, text_out = block.attn(hidden_states=image_in, encoder_hidden_states=text_in, **options)
    if block.use_dual_attention:
        gate, *mlp_vectors, second_in, second_gate = vectors
        image, vectors = ops.gated_residual(image, image_out, gate), [second_gate, *mlp_vectors]
        image_out = block.attn2(hidden_states=second_in, **options)
    image = shared.finish_stream(image, image_out, vectors, block.norm2, block.ff)
    if last:
        return None, image
    return shared.finish_stream(text, text_out, text_vectors, block.norm2_context, block.ff_context), image


def _attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **cross_attention_kwargs: Any,
) -> Tensor | tuple[Tensor, Tensor] | Decline:
    """The stock processor ignores the mask."""
    image, text = hidden_states, encoder_hidden_states
    has_norms = any(norm is not None for norm in (attn.norm_q, attn.norm_k, attn.norm_added_q, attn.norm_added_k))
    norms = shared.ONE_STREAM if text is None else shared.TWO_STREAMS
    if reason := shared.attention_obstacle(attn, None, cross_attention_kwargs, norms if has_norms else ()):
        return Decline(reason)
    if text is None:
        return shared.project_out(attn, shared.attend(attn, *shared.project_stream(attn, image, None)))
    return shared.attend_jointly(attn, image, text, None)


def _sample(cls: Any, sizes: SampleSizes) -> shared.Sample:
    block = cls(sizes.width, sizes.heads, sizes.head_dim, qk_norm="rms_norm", use_dual_attention=True)
    return block, sizes.streams() | {"temb": sizes.normal(1, sizes.width)}


def recipe(cls: type) -> Recipe:
    sd3, others = library_of(cls), "norm1 norm1_context attn attn2 ff ff_context"
    steps = (
        *shared.ADALN_ZERO,
        shared.adaln_step(sd3.SD35AdaLayerNormZeroX, _dual_adaln),
        shared.FINAL_ADALN,
        shared.block_step(cls, _block, "norm2 norm2_context", others, "context_pre_only", "use_dual_attention"),
        shared.attention_step(sd3.Attention, _attention, sd3.JointAttnProcessor2_0),
    )
    return shared.block_recipe(cls, _sample, *steps)
