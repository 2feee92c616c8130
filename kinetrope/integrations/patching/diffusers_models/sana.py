"""diffusers' Sana: only the modulation and the residuals, since its attention is linear and its MLP a convolution."""

import math
from typing import Any

from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._step import Recipe, taking
from kinetrope.integrations.patching.diffusers_models import _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


@taking("hidden_states attention_mask encoder_hidden_states encoder_attention_mask timestep height width")
def _block(block: Any, x: Tensor, unused: Any, text: Any, mask: Any, temb: Tensor, height: int, width: int) -> Tensor:
    vectors = (block.scale_shift_table + temb.reshape(len(x), 6, -1)).unbind(1)
    y, gate, shift, scale, mlp_gate = blocks.modulate(x, vectors, block.norm1)
    x = ops.gated_residual(x, block.attn1(y), gate)
    y = block.attn2(x, encoder_hidden_states=text, attention_mask=mask)
    x, y = blocks.join(x, y, (None, shift, scale), block.norm2)
    y = block.ff(y.unflatten(1, (height, width)).permute(0, 3, 1, 2))
    return ops.gated_residual(x, y.flatten(2).transpose(1, 2), mlp_gate)


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    height = math.gcd(sizes.tokens, 32)
    given = {"timestep": sizes.vectors(1, count=6), "height": height, "width": sizes.tokens // height}
    heads = sizes.heads, sizes.head_dim
    return cls(sizes.width, *heads, 0.0, *heads, sizes.width), sizes.streams() | given


def recipe(cls: type) -> Recipe:
    return blocks.recipe(cls, _sample, blocks.step(cls, _block, "norm1 norm2", "attn1 attn2 ff", "scale_shift_table"))
