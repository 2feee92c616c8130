"""diffusers' Qwen-Image 2.1: one stream, scales with no shifts, and a block-causal prefix whose keys may be cached."""

from typing import Any

import torch
from torch import Tensor

from kinetrope.integrations import diffusers_internals
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes

_CACHING = "layer_cache kv_cache_mode cache_write_slice segments key_valid"


@taking(f"hidden_states modulation rotary_emb attention_mask target_token_mask {_CACHING}")
def _block(block: Any, x: Tensor, table: Tensor, turns: Any, mask: Any, is_target: Any, *caching: Any) -> Tensor:
    # The prefix takes the table's last row, which is for a timestep of zero.
    samples = torch.arange(len(x), device=x.device)[:, None]
    index = None if is_target is None else samples.where(is_target, len(table) - 1)
    scale, gate, mlp_scale, mlp_gate = table.chunk(4, -1)
    y = blocks.modulate(x, (None, scale), block.img_norm1, block.attn, index=index)[0]
    others = dict(zip(_CACHING.split(), caching, strict=True))
    y = block.attn(hidden_states=y, attention_mask=mask, rotary_emb=turns, **others)
    vectors = gate.tanh(), None, mlp_scale, mlp_gate.tanh()
    return blocks.saturate(blocks.finish(x, y, vectors, block.img_norm2, block.img_mlp, index))


@taking("hidden_states", f"attention_mask rotary_emb {_CACHING}")
def _attention(attn: Any, x: Any, mask: Any, turns: Tensor | None, *caching: Any) -> Tensor | Decline:
    cache, mode, written, segments, counts = caching
    if segments is not None and diffusers_internals.attention_backend(attn.processor) is not None:
        return Decline("a prefix beside a backend of your choice")
    q, k, v = attention.project(attn, x, attention.from_complex(turns))
    if cache is not None and mode == "extract" and written is not None:
        cache.store(k[:, written].clone(), v[:, written].clone())
    elif cache is not None and mode == "cached":
        k, v = (torch.cat(both, 1) for both in zip(cache.get(), (k, v), strict=True))
    if segments is None:
        return attention.project_out(attn, attention.attend(attn, q, k, v, mask))
    outs = []
    for start, end, is_text in (*segments, (segments[-1][1] if segments else 0, k.shape[1], False)):
        seen = None if counts is None else counts[:, None, None, :end]
        if is_text:
            causal = q.new_ones(1, 1, end - start, end, dtype=torch.bool).tril(start)
            seen = causal if seen is None else causal & seen
        outs.append(attention.attend(attn, q[:, start:end], k[:, :end], v[:, :end], seen))
    return attention.project_out(attn, torch.cat(outs, 1))


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    x, turns = sizes.normal(1, sizes.tokens, sizes.width), torch.complex(*sizes.tables(sizes.tokens, twice=False))
    given = {"hidden_states": x, "modulation": sizes.vectors(2, count=4), "rotary_emb": turns}
    given["target_token_mask"] = torch.arange(sizes.tokens, device=x.device) >= sizes.tokens // 8 + 1
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def recipe(cls: type) -> Recipe:
    qwen, block = library_of(cls), blocks.step(cls, _block, "img_norm1 img_norm2", "attn img_mlp")
    attend = attention.step(qwen.QwenImage21Attention, _attention, qwen.QwenImage21AttnProcessor)
    mlp = blocks.swiglu_step(qwen.QwenImage21SwiGLUFeedForward, "gate_layer proj out", "activation_fn", "hidden_states")
    return blocks.recipe(cls, _sample, block, attend, mlp)
