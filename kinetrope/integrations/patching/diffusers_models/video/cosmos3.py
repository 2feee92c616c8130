"""diffusers' Cosmos 3: a causal text stream and a generated one that sees it, packed, each with its own weights."""

from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._layers import CosSin
from kinetrope.integrations.patching._step import Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes

_PARAMETERS, _NORMS = "und_seq gen_seq rotary_emb", ("input_layernorm", "post_attention_layernorm")


@taking(_PARAMETERS)
def _layer(layer: Any, text: Tensor, media: Tensor, tables: CosSin) -> tuple[Tensor, Tensor]:
    attn, none = layer.self_attn, (None,) * 4  # no modulation, and no gates
    text_in = blocks.modulate(text, none, layer.input_layernorm, attn)[0]
    text_out, media_out = attn(text_in, blocks.modulate(media, none, layer.input_layernorm_moe_gen, attn)[0], tables)
    text = blocks.finish(text, text_out, none, layer.post_attention_layernorm, layer.mlp)
    return text, blocks.finish(media, media_out, none, layer.post_attention_layernorm_moe_gen, layer.mlp_moe_gen)


@taking(_PARAMETERS)
def _attention(attn: Any, text: Any, media: Any, tables: CosSin) -> tuple[Tensor, Tensor]:
    halves = [table.chunk(2, -1)[0] for table in tables]
    q, k, v = (x[None] for x in attention.project(attn, text, None))
    # The generated stream may see the text's keys under a norm of their own.
    seen = k if attn.k_norm_und_for_gen is None else attn.k_norm_und_for_gen(k)
    (q, k), seen = ops.rope(q, k, *halves[:2]), ops.rope(seen, None, *halves[:2])[0]
    own_q, own_k, own_v = (x[None] for x in attention.project(attn, media, halves[2:], added=True, halves=True))
    out = attention.attend(attn, own_q, torch.cat([seen, own_k], 1), torch.cat([v, own_v], 1))
    return attn.to_out(attention.attend(attn, q, k, v, causal=True)[0]), attn.to_add_out(out[0])


def _is_gated(mlp: Any) -> bool:
    return mlp.hidden_act == "silu"


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    heads = sizes.head_dim, sizes.heads, max(sizes.heads // 4, 1)
    block = sizes.block or cls(sizes.width, *heads, 3 * sizes.width, False, 1e-6)
    text, media = (sizes.normal(length, block.hidden_size) for length in (sizes.words, sizes.tokens))
    tables = [table.repeat(1, 2) for x in (text, media) for table in sizes.tables(len(x), twice=False)]
    return block, {"gen_seq": media, "und_seq": text, "rotary_emb": tables}


def recipe(cls: type) -> Recipe:
    cosmos, norms = library_of(cls), " ".join(f"{name} {name}_moe_gen" for name in _NORMS)
    kinds = cosmos.Cosmos3PackedMoTAttention, _attention, cosmos.Cosmos3AttnProcessor
    mlp = blocks.swiglu_step(cosmos.Cosmos3VLTextMLP, "gate_proj up_proj down_proj", "act_fn", applies=_is_gated)
    block = blocks.step(cls, _layer, norms, "self_attn mlp mlp_moe_gen")
    return blocks.recipe(cls, _sample, block, attention.step(*kinds, others="k_norm_und_for_gen"), mlp)
