"""diffusers' Z-Image: an RMS norm before and after each branch, scales with no shifts, and complex RoPE tables."""

from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._step import Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


@taking("x attn_mask freqs_cis adaln_input noise_mask adaln_noisy adaln_clean")
def _block(block: Any, x: Tensor, mask: Any, turns: Any, temb: Any, is_noisy: Any, *noisy_and_clean: Any) -> Tensor:
    index, scale, gate, ffn_scale, ffn_gate = None, None, None, None, None
    if block.modulation:
        if is_noisy is None:
            table = block.adaLN_modulation(temb)
        else:
            table = torch.cat([block.adaLN_modulation(each) for each in noisy_and_clean])
            index = torch.arange(len(x), device=x.device)[:, None] + len(x) * (is_noisy != 1)
        scale, gate, ffn_scale, ffn_gate = table.chunk(4, 1)
        gate, ffn_gate = gate.tanh(), ffn_gate.tanh()
    y = blocks.modulate(x, (None, scale), block.attention_norm1, block.attention, index=index)[0]
    y = blocks.normed(block.attention(y, attention_mask=mask, freqs_cis=turns), block.attention_norm2)
    x, y = blocks.join(x, y, (gate, None, ffn_scale), block.ffn_norm1, block.feed_forward, index=index)
    return ops.gated_residual(x, blocks.normed(block.feed_forward(y), block.ffn_norm2), ffn_gate, index=index)


@taking(attention.USUAL, "freqs_cis")
def _attention(attn: Any, x: Any, unused: Any, mask: Tensor | None, turns: Tensor | None) -> Tensor:
    q, k, v = attention.project(attn, x, attention.from_complex(turns))
    mask = mask[:, None, None] if mask is not None and mask.dim() == 2 else mask
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    block = cls(0, sizes.width, sizes.heads, sizes.heads, 1e-5, True)
    x, embedding = sizes.normal(1, sizes.tokens, sizes.width), sizes.normal(1, block.adaLN_modulation[0].in_features)
    turns = torch.complex(*sizes.tables(1, sizes.tokens, twice=False))
    return block, {"x": x, "attn_mask": None, "freqs_cis": turns, "adaln_input": embedding}


def recipe(cls: type) -> Recipe:
    z_image, norms = library_of(cls), "attention_norm1 attention_norm2 ffn_norm1 ffn_norm2"
    optional = ("adaLN_modulation",)
    block = blocks.step(cls, _block, norms, "attention feed_forward", "modulation", optional_children=optional)
    attend = attention.step(z_image.Attention, _attention, z_image.ZSingleStreamAttnProcessor)
    return blocks.recipe(cls, _sample, block, attend, blocks.swiglu_step(z_image.FeedForward, "w1 w3 w2"))
