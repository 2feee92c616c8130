"""diffusers' Qwen-Image and Qwen-Image 2.1, whose RoPE tables are complex."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_qwenimage as qwen
from torch import Tensor

from kinetrope.integrations import diffusers_internals
from kinetrope.integrations.patching._step import Decline, Miniature, Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks

_CACHING = "layer_cache kv_cache_mode cache_write_slice segments key_valid"


@taking(f"{blocks.STREAMS} encoder_hidden_states_mask temb image_rotary_emb joint_attention_kwargs modulate_index")
def _block(block: Any, image: Tensor, text: Tensor, mask: Any, temb: Tensor, turns: Any, *others: Any) -> Any:
    # When editing, temb holds every sample's timestep and then every sample's zero, which the source pictures take.
    (options, sources), samples, index, attn = others, len(temb) // 2, None, block.attn
    if sources is not None:
        index = torch.arange(samples, device=image.device)[:, None] + samples * (sources != 0)
    image_table, text_table = block.img_mod(temb), block.txt_mod(temb[:samples] if block.zero_cond_t else temb)
    image_in, *image_vectors = blocks.modulate(image, image_table.chunk(6, -1), block.img_norm1, attn, index=index)
    text_in, *text_vectors = blocks.modulate(text, text_table.chunk(6, -1), block.txt_norm1, attn)
    given = {"hidden_states": image_in, "encoder_hidden_states": text_in, "encoder_hidden_states_mask": mask}
    image_out, text_out = attn(**given, image_rotary_emb=turns, **options or {})
    image = blocks.finish(image, image_out, image_vectors, block.img_norm2, block.img_mlp, index)
    text = blocks.finish(text, text_out, text_vectors, block.txt_norm2, block.txt_mlp)
    return blocks.saturate(text), blocks.saturate(image)


@taking(attention.USUAL, "encoder_hidden_states_mask image_rotary_emb")
def _attention(attn: Any, image: Any, text: Any, other_mask: Any, mask: Tensor | None, turns: Any) -> Any:
    if text is None or other_mask is not None:
        return Decline("no text stream" if text is None else "argument attention_mask")
    tables = [None, None] if turns is None else [attention.from_complex(stream) for stream in turns]
    streams = attention.project(attn, image, tables[0]), attention.project(attn, text, tables[1], added=True)
    mask = None if mask is None else F.pad(mask, (0, image.shape[1]), value=1)[:, None, None]
    return attention.attend_jointly(attn, streams, mask, -1)


def _miniature() -> Miniature:
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 4, "axes_dims_rope": (2, 2, 4)}
    # The second block shows what the first did to the text.
    sizes |= {"num_layers": 2, "attention_head_dim": 8, "num_attention_heads": 2, "zero_cond_t": True}
    model = qwen.QwenImageTransformer2DModel(**sizes)
    image, text, mask = torch.randn(1, 6, 4).double(), torch.randn(1, 3, 4).double(), torch.tensor([[1, 1, 0]])
    inputs = image, text, mask, torch.rand(1), [[(1, 2, 2), (1, 1, 2)]]
    return model, lambda: model(*inputs)[0]


def _sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block = sizes.block or cls(sizes.width, sizes.heads, sizes.head_dim)
    turns = [torch.complex(*sizes.tables(length, twice=False)) for length in (sizes.tokens, sizes.words)]
    given = {"encoder_hidden_states_mask": None, "temb": sizes.normal(1, sizes.width), "image_rotary_emb": turns}
    if block.zero_cond_t:
        given["temb"] = sizes.normal(2, sizes.width)
        given["modulate_index"] = turns[0].new_zeros(1, sizes.tokens, dtype=torch.int64)
    return block, sizes.streams() | given


def recipe(cls: type) -> Recipe:
    """A text and an image stream, each with its tables; two timesteps when editing."""
    norms, others = "img_norm1 img_norm2 txt_norm1 txt_norm2", "attn img_mod img_mlp txt_mod txt_mlp"
    block = blocks.step(qwen.QwenImageTransformerBlock, _block, norms, others, "zero_cond_t")
    attend = attention.step(qwen.Attention, _attention, qwen.QwenDoubleStreamAttnProcessor2_0)
    return blocks.recipe(cls, _sample, block, attend, blocks.FINAL_ADALN, miniature=_miniature)


@taking(f"hidden_states modulation rotary_emb attention_mask target_token_mask {_CACHING}")
def _v21_block(block: Any, x: Tensor, table: Tensor, turns: Any, mask: Any, is_target: Any, *caching: Any) -> Tensor:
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
def _v21_attention(attn: Any, x: Any, mask: Any, turns: Tensor | None, *caching: Any) -> Tensor | Decline:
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


def _v21_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    x, turns = sizes.normal(1, sizes.tokens, sizes.width), torch.complex(*sizes.tables(sizes.tokens, twice=False))
    given = {"hidden_states": x, "modulation": sizes.vectors(2, count=4), "rotary_emb": turns}
    given["target_token_mask"] = torch.arange(sizes.tokens, device=x.device) >= sizes.tokens // 8 + 1
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def v21_recipe(cls: type) -> Recipe:
    """One stream, scales with no shifts, and a block-causal prefix whose keys may be cached."""
    v21, block = library_of(cls), blocks.step(cls, _v21_block, "img_norm1 img_norm2", "attn img_mlp")
    attend = attention.step(v21.QwenImage21Attention, _v21_attention, v21.QwenImage21AttnProcessor)
    mlp = blocks.swiglu_step(v21.QwenImage21SwiGLUFeedForward, "gate_layer proj out", "activation_fn", "hidden_states")
    return blocks.recipe(cls, _v21_sample, block, attend, mlp)
