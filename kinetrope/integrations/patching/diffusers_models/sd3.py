"""diffusers' SD3 and 3.5: two streams with the text last, no RoPE, and in some blocks a second attention."""

from typing import Any

from torch import Tensor

from kinetrope import ops
from kinetrope.integrations import diffusers_internals
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


def _dual_adaln(layer: Any, hidden_states: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
    *first, shift, scale, gate = blocks.single_adaln(layer, hidden_states, emb)
    return *first, *blocks.modulate(hidden_states, (shift, scale, gate), layer.norm)


@taking(f"{blocks.STREAMS} temb joint_attention_kwargs")
def _block(block: Any, image: Tensor, text: Tensor, temb: Tensor, options: Any) -> Any:
    if diffusers_internals.is_chunked(block):
        return Decline("a chunked MLP")
    last, dual, norm = block.context_pre_only, block.use_dual_attention, block.norm1_context
    image_in, *vectors = blocks.adaln_zero(block.norm1, image, temb, *[block.attn] * (not dual))
    text_in, *text_vectors = [norm(text, temb)] if last else blocks.adaln_zero(norm, text, temb, block.attn)
    image_out, text_out = block.attn(hidden_states=image_in, encoder_hidden_states=text_in, **options or {})
    if dual:
        gate, *mlp_vectors, second_in, second_gate = vectors
        image, vectors = ops.gated_residual(image, image_out, gate), [second_gate, *mlp_vectors]
        image_out = block.attn2(hidden_states=second_in, **options or {})
    image = blocks.finish(image, image_out, vectors, block.norm2, block.ff)
    # Nothing reads the last block's text.
    return None if last else blocks.finish(text, text_out, text_vectors, block.norm2_context, block.ff_context), image


@taking(attention.USUAL)
def _attention(attn: Any, image: Any, text: Any, mask: Any) -> Any:
    """The stock processor ignores the mask."""
    own = attention.project(attn, image, None)
    if text is None:
        return attention.project_out(attn, attention.attend(attn, *own))
    return attention.attend_jointly(attn, (own, attention.project(attn, text, None, added=True)), None)


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    block = cls(sizes.width, sizes.heads, sizes.head_dim, qk_norm="rms_norm", use_dual_attention=True)
    return block, sizes.streams() | {"temb": sizes.normal(1, sizes.width)}


def recipe(cls: type) -> Recipe:
    sd3, others = library_of(cls), "norm1 norm1_context attn attn2 ff ff_context"
    norms = *blocks.ADALN_ZERO, blocks.adaln_step(sd3.SD35AdaLayerNormZeroX, _dual_adaln), blocks.FINAL_ADALN
    block = blocks.step(cls, _block, "norm2 norm2_context", others, "context_pre_only", "use_dual_attention")
    attend = attention.step(sd3.Attention, _attention, sd3.JointAttnProcessor2_0)
    return blocks.recipe(cls, _sample, *norms, block, attend)
