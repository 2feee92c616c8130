"""diffusers' CogVideoX: a text and a video stream that share their weights, and layer norms on q and k."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kinetrope import ops
from kinetrope.integrations._layers import CosSin, leave_unturned
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


def _vectors(layer: Any, temb: Tensor) -> list[Sequence[Tensor]]:
    """A shift, a scale and a gate, for the video and then for the text."""
    return [half.chunk(3, 1) for half in layer.linear(layer.silu(temb)).chunk(2, 1)]


@taking(f"{blocks.STREAMS} temb image_rotary_emb attention_kwargs")
def _block(block: Any, video: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, options: Any) -> Any:
    (first, text_first), (second, text_second) = _vectors(block.norm1, temb), _vectors(block.norm2, temb)
    video_in, gate = blocks.modulate(video, first, block.norm1.norm, block.attn1)
    text_in, text_gate = blocks.modulate(text, text_first, block.norm1.norm, block.attn1)
    outs = block.attn1(hidden_states=video_in, encoder_hidden_states=text_in, image_rotary_emb=tables, **options or {})
    video, video_in = blocks.join(video, outs[0], (gate, *second[:2]), block.norm2.norm, block.ff)
    text, text_in = blocks.join(text, outs[1], (text_gate, *text_second[:2]), block.norm2.norm, block.ff)
    y, words = block.ff(blocks.joined(text_in, video_in)), text.shape[1]
    return ops.gated_residual(video, y[:, words:], second[2]), ops.gated_residual(text, y[:, :words], text_second[2])


@taking(attention.USUAL, "image_rotary_emb")
def _attention(attn: Any, video: Any, text: Any, mask: Any, tables: CosSin | None) -> Any:
    if mask is not None or attn.is_cross_attention:
        return Decline("a mask, or keys of another stream")
    words, tables = text.shape[1], attention.halved(tables, video)
    q, k, v = attention.project(attn, blocks.joined(text, video), tables and leave_unturned(tables, before=words))
    out = attention.project_out(attn, attention.attend(attn, q, k, v))
    return out[:, words:], out[:, :words]


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    block = sizes.block or cls(sizes.width, sizes.heads, sizes.head_dim, 512)
    temb = 0.1 * sizes.normal(1, block.norm1.linear.in_features)
    return block, sizes.streams() | {"temb": temb, "image_rotary_emb": sizes.tables(sizes.tokens)}


def recipe(cls: type) -> Recipe:
    cog, block = library_of(cls), blocks.step(cls, _block, "norm1.norm norm2.norm", "attn1 ff")
    return blocks.recipe(cls, _sample, block, attention.step(cog.Attention, _attention, cog.CogVideoXAttnProcessor2_0))
