"""diffusers' Flux 3: attention and an MLP side by side, on one stream or on two that share their weights."""

from typing import Any

from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._layers import CosSin
from kinetrope.integrations.patching._step import Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


def _branches(block: Any, y: Any, tables: CosSin | None) -> Tensor:
    return block.attn(hidden_states=y, image_rotary_emb=tables) + block.ff(y)


@taking("hidden_states temb_mod image_rotary_emb")
def _mode_block(block: Any, x: Tensor, temb: Tensor, tables: CosSin | None) -> Tensor:
    y, gate = blocks.modulate(x, temb.chunk(3, -1), block.norm, block.attn, block.ff)
    return ops.gated_residual(x, _branches(block, y, tables), gate)


@taking(f"{blocks.STREAMS} temb_mod temb_mod_context image_rotary_emb")
def _single_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, text_temb: Tensor, tables: Any) -> Any:
    image_in, gate = blocks.modulate(image, temb.chunk(3, -1), block.norm, block.attn, block.ff)
    text_in, text_gate = blocks.modulate(text, text_temb.chunk(3, -1), block.norm, block.attn, block.ff)
    y, words = _branches(block, blocks.joined(text_in, image_in), tables), text.shape[1]
    return ops.gated_residual(text, y[:, :words], text_gate), ops.gated_residual(image, y[:, words:], gate)


@taking("hidden_states attention_mask image_rotary_emb")
def _attention(attn: Any, x: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    q, k, v = attention.project(attn, x, attention.halved(tables, x), fusable=True)
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    given, words = {"hidden_states": sizes.normal(1, sizes.tokens, sizes.width)}, 0
    if "Single" in cls.__name__:
        given, words = sizes.streams() | {"temb_mod_context": sizes.vectors(1, 1, count=3)}, sizes.words
    others = {"temb_mod": sizes.vectors(1, 1, count=3), "image_rotary_emb": sizes.tables(words + sizes.tokens)}
    return cls(sizes.width, sizes.heads, sizes.head_dim), given | others


def recipe(cls: type) -> Recipe:
    flux3 = library_of(cls)
    block = blocks.step(cls, _single_block if "Single" in cls.__name__ else _mode_block, "norm", "attn ff")
    attend = attention.step(flux3.Flux3Attention, _attention, flux3.Flux3AttnProcessor)
    mlp = blocks.swiglu_step(flux3.Flux3FeedForward, "linear_in linear_out", "act_fn")
    return blocks.recipe(cls, _sample, block, attend, mlp)
