"""diffusers' Krea 2: one stream, RMS norms, grouped heads, and a gate on attention's result."""

from typing import Any

from torch import Tensor

from kinetrope.integrations._layers import CosSin
from kinetrope.integrations.patching._step import Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


@taking("hidden_states temb image_rotary_emb attention_mask")
def _block(block: Any, x: Tensor, temb: Tensor, tables: CosSin | None, mask: Tensor | None) -> Tensor:
    table = temb.unflatten(-1, (6, -1)) + block.scale_shift_table
    scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = table.unbind(-2)
    y = blocks.modulate(x, (shift, scale), block.norm1, block.attn)[0]
    y = block.attn(y, attention_mask=mask, image_rotary_emb=tables)
    return blocks.finish(x, y, (gate, mlp_shift, mlp_scale, mlp_gate), block.norm2, block.ff)


@taking("hidden_states attention_mask image_rotary_emb")
def _attention(attn: Any, x: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    q, k, v = attention.project(attn, x, attention.halved(tables, x))
    return attn.to_out[0](attention.attend(attn, q, k, v, mask) * attn.to_gate(x).sigmoid())


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    given = {"hidden_states": sizes.normal(1, sizes.tokens, sizes.width), "temb": sizes.vectors(1, 1, count=6)}
    block = cls(sizes.width, sizes.width * 8 // 3, sizes.heads, max(sizes.heads // 4, 1), 1e-5)
    return block, given | {"image_rotary_emb": sizes.tables(sizes.tokens)}


def recipe(cls: type) -> Recipe:
    krea2, block = library_of(cls), blocks.step(cls, _block, "norm1 norm2", "attn ff", "scale_shift_table")
    attend = attention.step(krea2.Krea2Attention, _attention, krea2.Krea2AttnProcessor, inlets="to_gate")
    mlp = blocks.swiglu_step(krea2.Krea2SwiGLU, "gate up down", parameter="hidden_states")
    return blocks.recipe(cls, _sample, block, attend, mlp)
