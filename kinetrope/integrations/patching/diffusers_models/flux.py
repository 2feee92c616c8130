"""diffusers' Flux and its heirs Chroma, Flux2 and Flux 3: QK-norm by head, interleaved RoPE, and the text first."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from diffusers.models.transformers import transformer_flux as flux
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations._layers import CosSin, in_heads
from kinetrope.integrations.patching._step import Decline, Recipe, Step, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks

_PARAMETERS = f"{blocks.STREAMS} temb image_rotary_emb joint_attention_kwargs"
_CHROMAS = "temb image_rotary_emb attention_mask joint_attention_kwargs"
_VECTORS = {"temb": 1, "temb_mod": 3, "temb_mod_context": 3, "temb_mod_img": 6, "temb_mod_txt": 6}  # in each parameter


def _run_double(block: Any, image: Tensor, text: Tensor, tembs: Sequence[Tensor], **options: Any) -> tuple[Tensor, ...]:
    each = zip((block.norm1, block.norm1_context), (image, text), tembs, strict=True)
    modulated = [blocks.adaln_zero(norm, x, temb, block.attn) for norm, x, temb in each]
    image, text, *ip_adapter = blocks.finish_streams(block, image, text, modulated, **options)
    return blocks.saturate(text), image + ip_adapter[0] if ip_adapter else image


def _run_single(block: Any, x: Tensor, temb: Tensor, **options: Any) -> Tensor:
    y, gate = blocks.adaln_zero(block.norm, x, temb, block.attn, block.proj_mlp)
    return blocks.saturate(blocks.beside_attention(block, x, y, gate, block.attn(hidden_states=y, **options)))


@taking(_PARAMETERS)
def _double_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, options: Any) -> Any:
    return _run_double(block, image, text, (temb, temb), image_rotary_emb=tables, **options or {})


@taking(_PARAMETERS)
def _single_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, options: Any) -> Any:
    x = _run_single(block, torch.cat([text, image], 1), temb, image_rotary_emb=tables, **options or {})
    return x[:, : text.shape[1]], x[:, text.shape[1] :]


@taking(f"{attention.USUAL} image_rotary_emb")
def _flux_attention(attn: Any, x: Any, text: Any, mask: Tensor | None, tables: CosSin | None) -> Any:
    """The text comes first, in the tables too, and one stream is not projected out."""
    if (text is None) != (attn.added_kv_proj_dim is None):
        return Decline("another number of streams")
    if text is None:
        q, k, v = attention.project(attn, x, attention.halved(tables, x), fusable=True)
        return attention.attend(attn, q, k, v, mask)
    words = text.shape[1]
    image = attention.project(attn, x, attention.halved(tables, x, slice(words, None)), fusable=True)
    text = attention.project(attn, text, attention.halved(tables, x, slice(words)), added=True, fusable=True)
    return attention.attend_jointly(attn, (image, text), mask, -1)


def _steps(double: Any, run_double: Any, single: Any, run_single: Any) -> tuple[Step, ...]:
    first = blocks.step(double, run_double, "norm2 norm2_context", "norm1 norm1_context attn ff ff_context")
    second = Step("gated residual", single, run_single, children=("norm", "proj_mlp", "act_mlp", "attn", "proj_out"))
    return first, second, attention.step(flux.FluxAttention, _flux_attention, flux.FluxAttnProcessor)


def _sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    """For a block of Flux, Flux2 or Flux 3, whose parameters say which streams and conditioning it takes."""
    taken, rows = inspect.signature(cls.forward).parameters, (1, 1) if "Flux3" in cls.__name__ else (1,)
    given = {name: x for name, x in sizes.streams().items() if name in taken}
    given["image_rotary_emb"] = sizes.tables(sum(x.shape[1] for x in given.values()))
    given |= {name: sizes.vectors(*rows, count=count) for name, count in _VECTORS.items() if name in taken}
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def recipe(cls: type) -> Recipe:
    """Blocks with a text and an image stream, then blocks with one."""
    own = _steps(flux.FluxTransformerBlock, _double_block, flux.FluxSingleTransformerBlock, _single_block)
    return blocks.recipe(cls, _sample, *blocks.ADALN_ZERO, *own)


def _for_attention(tables: CosSin | None, mask: Tensor | None, options: Any) -> dict[str, Any]:
    mask = None if mask is None else mask[:, None, None, :] * mask[:, None, :, None]
    return dict(image_rotary_emb=tables, attention_mask=mask, **options or {})


@taking(f"{blocks.STREAMS} {_CHROMAS}")
def _chroma_double(block: Any, image: Tensor, text: Tensor, temb: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return _run_double(block, image, text, (temb[:, :6], temb[:, 6:]), **_for_attention(*others))


@taking(f"hidden_states {_CHROMAS}")
def _chroma_single(block: Any, x: Tensor, temb: Tensor, *others: Any) -> Tensor:
    return _run_single(block, x, temb, **_for_attention(*others))


def _chroma_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    single, tables = "Single" in cls.__name__, sizes.tables(sizes.words + sizes.tokens)
    given = {"hidden_states": sizes.normal(1, len(tables[0]), sizes.width)} if single else sizes.streams()
    given |= {"temb": sizes.vectors(1, 3 if single else 12), "image_rotary_emb": tables}
    return cls(sizes.width, sizes.heads, sizes.head_dim), given


def chroma_recipe(cls: type) -> Recipe:
    """Flux's blocks, with modulation that the model works out for them, and a mask."""
    chroma = library_of(cls)
    double = blocks.adaln_step(chroma.ChromaAdaLayerNormZeroPruned, blocks.double_adaln, "")
    single = blocks.adaln_step(chroma.ChromaAdaLayerNormZeroSinglePruned, blocks.single_adaln, "")
    own = _steps(chroma.ChromaTransformerBlock, _chroma_double, chroma.ChromaSingleTransformerBlock, _chroma_single)
    return blocks.recipe(cls, _chroma_sample, double, single, *own)


@taking(f"{blocks.STREAMS} temb_mod_img temb_mod_txt image_rotary_emb joint_attention_kwargs")
def _flux2_double(block: Any, image: Tensor, text: Tensor, temb: Tensor, text_temb: Tensor, *others: Any) -> Any:
    own = blocks.modulate(image, temb.chunk(6, -1), block.norm1, block.attn)
    modulated = own, blocks.modulate(text, text_temb.chunk(6, -1), block.norm1_context, block.attn)
    tables, options = others
    image, text = blocks.finish_streams(block, image, text, modulated, image_rotary_emb=tables, **options or {})
    return blocks.saturate(text), image


@taking(f"{blocks.STREAMS} temb_mod image_rotary_emb joint_attention_kwargs split_hidden_states text_seq_len")
def _flux2_single(block: Any, x: Tensor, text: Any, temb: Tensor, tables: Any, options: Any, *others: Any) -> Any:
    split, words = others
    if text is not None:
        x, words = torch.cat([text, x], 1), text.shape[1]
    y, gate = blocks.modulate(x, temb.chunk(3, -1), block.norm, block.attn)
    y = block.attn(hidden_states=y, image_rotary_emb=tables, **options or {})
    x = blocks.saturate(ops.gated_residual(x, y, gate))
    return (x[:, :words], x[:, words:]) if split else x


@taking("hidden_states attention_mask image_rotary_emb")
def _attention_beside_mlp(attn: Any, x: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    projected, own = attn.to_qkv_mlp_proj(x), 3 * attn.inner_dim
    # Under tensor parallelism this rank has a share of each part.
    width = projected.shape[-1] * own // (own + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    q, k, v = in_heads(projected[..., :width].chunk(3, -1), attn.head_dim)
    q, k = blocks.norm_and_rotate(q, k, (attn.norm_q, attn.norm_k), attention.halved(tables, q))
    return attn.to_out(torch.cat([attention.attend(attn, q, k, v, mask), attn.mlp_act_fn(projected[..., width:])], -1))


def _swiglu(layer: Any, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return ops.activation(gate, "silu", up=up)


def flux2_recipe(cls: type) -> Recipe:
    """Modulation that all blocks share, SwiGLU, and single blocks with one projection for everything."""
    flux2 = library_of(cls)
    if "Single" in cls.__name__:
        block, kinds = blocks.step(cls, _flux2_single, "norm", "attn"), flux2.Flux2ParallelSelfAttention
        reads = "processor", "head_dim", "mlp_hidden_dim", "mlp_mult_factor"
        children = "to_qkv_mlp_proj", "mlp_act_fn"
        fields: Any = {"inlets": children[0], "reads": reads, "children": children}
        attend = attention.step(kinds, _attention_beside_mlp, flux2.Flux2ParallelSelfAttnProcessor, **fields)
        gate = partial(blocks.gate_obstacle, "gate_fn")
        swiglu = Step("SwiGLU", flux2.Flux2SwiGLU, _swiglu, children=("gate_fn",), obstacle=gate)
        return blocks.recipe(cls, _sample, block, attend, swiglu)
    block = blocks.step(cls, _flux2_double, "norm1 norm1_context norm2 norm2_context", "attn ff ff_context")
    attend = attention.step(flux2.Flux2Attention, _flux_attention, flux2.Flux2AttnProcessor)
    attend = replace(attend, reads=(*attend.reads, "add_q_proj"))  # only with text is it Flux's
    mlp = blocks.swiglu_step(flux2.Flux2FeedForward, "linear_in linear_out", "act_fn")
    return blocks.recipe(cls, _sample, block, attend, mlp)


@taking("hidden_states temb_mod image_rotary_emb")
def _flux3_mode(block: Any, x: Tensor, temb: Tensor, tables: CosSin | None) -> Tensor:
    y, gate = blocks.modulate(x, temb.chunk(3, -1), block.norm, block.attn, block.ff)
    return ops.gated_residual(x, block.attn(hidden_states=y, image_rotary_emb=tables) + block.ff(y), gate)


@taking(f"{blocks.STREAMS} temb_mod temb_mod_context image_rotary_emb")
def _flux3_single(block: Any, image: Tensor, text: Tensor, temb: Tensor, text_temb: Tensor, tables: Any) -> Any:
    image_in, gate = blocks.modulate(image, temb.chunk(3, -1), block.norm, block.attn, block.ff)
    text_in, text_gate = blocks.modulate(text, text_temb.chunk(3, -1), block.norm, block.attn, block.ff)
    y, words = blocks.joined(text_in, image_in), text.shape[1]
    y = block.attn(hidden_states=y, image_rotary_emb=tables) + block.ff(y)
    return ops.gated_residual(text, y[:, :words], text_gate), ops.gated_residual(image, y[:, words:], gate)


@taking("hidden_states attention_mask image_rotary_emb")
def _flux3_attention(attn: Any, x: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    q, k, v = attention.project(attn, x, attention.halved(tables, x), fusable=True)
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask))


def flux3_recipe(cls: type) -> Recipe:
    """Attention and an MLP side by side, on one stream or on two that share their weights."""
    flux3 = library_of(cls)
    block = blocks.step(cls, _flux3_single if "Single" in cls.__name__ else _flux3_mode, "norm", "attn ff")
    attend = attention.step(flux3.Flux3Attention, _flux3_attention, flux3.Flux3AttnProcessor)
    mlp = blocks.swiglu_step(flux3.Flux3FeedForward, "linear_in linear_out", "act_fn")
    return blocks.recipe(cls, _sample, block, attend, mlp)
