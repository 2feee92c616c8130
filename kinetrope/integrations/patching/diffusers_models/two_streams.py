"""diffusers' SD3, CogVideoX, HunyuanVideo, Cosmos 3 and Qwen-Image: streams of text and of media attend jointly."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations import diffusers_internals
from kinetrope.integrations._layers import CosSin, leave_unturned
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, patch_on, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks

_FIRST_FRAME = "token_replace_emb num_tokens"  # which Hunyuan's plain blocks are given too, and ignore


def _dual_adaln(layer: Any, hidden_states: Tensor, emb: Tensor | None = None) -> tuple[Tensor, ...]:
    *first, shift, scale, gate = blocks.single_adaln(layer, hidden_states, emb)
    return *first, *blocks.modulate(hidden_states, (shift, scale, gate), layer.norm)


@taking(f"{blocks.STREAMS} temb joint_attention_kwargs")
def _sd3_block(block: Any, image: Tensor, text: Tensor, temb: Tensor, options: Any) -> Any:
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
def _sd3_attention(attn: Any, image: Any, text: Any, mask: Any) -> Any:
    """The stock processor ignores the mask."""
    own = attention.project(attn, image, None)
    if text is None:
        return attention.project_out(attn, attention.attend(attn, *own))
    return attention.attend_jointly(attn, (own, attention.project(attn, text, None, added=True)), None)


def _sd3_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block = cls(sizes.width, sizes.heads, sizes.head_dim, qk_norm="rms_norm", use_dual_attention=True)
    return block, sizes.streams() | {"temb": sizes.normal(1, sizes.width)}


def sd3_recipe(cls: type) -> Recipe:
    """SD3 and 3.5: the text last, no RoPE at all, and in some blocks a second attention."""
    sd3, others = library_of(cls), "norm1 norm1_context attn attn2 ff ff_context"
    norms = *blocks.ADALN_ZERO, blocks.adaln_step(sd3.SD35AdaLayerNormZeroX, _dual_adaln), blocks.FINAL_ADALN
    block = blocks.step(cls, _sd3_block, "norm2 norm2_context", others, "context_pre_only", "use_dual_attention")
    attend = attention.step(sd3.Attention, _sd3_attention, sd3.JointAttnProcessor2_0)
    return blocks.recipe(cls, _sd3_sample, *norms, block, attend)


def _cog_vectors(layer: Any, temb: Tensor) -> list[Sequence[Tensor]]:
    """A shift, a scale and a gate, for the video and then for the text."""
    return [half.chunk(3, 1) for half in layer.linear(layer.silu(temb)).chunk(2, 1)]


@taking(f"{blocks.STREAMS} temb image_rotary_emb attention_kwargs")
def _cog_block(block: Any, video: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, options: Any) -> Any:
    (first, text_first), (second, text_second) = _cog_vectors(block.norm1, temb), _cog_vectors(block.norm2, temb)
    video_in, gate = blocks.modulate(video, first, block.norm1.norm, block.attn1)
    text_in, text_gate = blocks.modulate(text, text_first, block.norm1.norm, block.attn1)
    outs = block.attn1(hidden_states=video_in, encoder_hidden_states=text_in, image_rotary_emb=tables, **options or {})
    video, video_in = blocks.join(video, outs[0], (gate, *second[:2]), block.norm2.norm, block.ff)
    text, text_in = blocks.join(text, outs[1], (text_gate, *text_second[:2]), block.norm2.norm, block.ff)
    y, words = block.ff(blocks.joined(text_in, video_in)), text.shape[1]
    return ops.gated_residual(video, y[:, words:], second[2]), ops.gated_residual(text, y[:, :words], text_second[2])


@taking(attention.USUAL, "image_rotary_emb")
def _cog_attention(attn: Any, video: Any, text: Any, mask: Any, tables: CosSin | None) -> Any:
    if mask is not None or attn.is_cross_attention:
        return Decline("a mask, or keys of another stream")
    words, tables = text.shape[1], attention.halved(tables, video)
    q, k, v = attention.project(attn, blocks.joined(text, video), tables and leave_unturned(tables, before=words))
    out = attention.project_out(attn, attention.attend(attn, q, k, v))
    return out[:, words:], out[:, :words]


def _cog_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    block = sizes.block or cls(sizes.width, sizes.heads, sizes.head_dim, 512)
    temb = 0.1 * sizes.normal(1, block.norm1.linear.in_features)
    return block, sizes.streams() | {"temb": temb, "image_rotary_emb": sizes.tables(sizes.tokens)}


def cog_recipe(cls: type) -> Recipe:
    """CogVideoX: the streams share their weights, and q and k have layer norms."""
    cog, block = library_of(cls), blocks.step(cls, _cog_block, "norm1.norm norm2.norm", "attn1 ff")
    attend = attention.step(cog.Attention, _cog_attention, cog.CogVideoXAttnProcessor2_0)
    return blocks.recipe(cls, _cog_sample, block, attend)


def _modulate(layer: Any, x: Tensor, temb: Tensor, first_frame: Sequence[Any], *into: nn.Module) -> tuple[Any, Any]:
    """With `token_replace`, the first frame has a timestep of its own. Also gives each token's row of the vectors."""
    if "TokenReplace" not in type(layer).__name__:
        return blocks.adaln_zero(layer, x, temb, *into), None
    table = layer.linear(layer.silu(torch.cat([temb, first_frame[0]])))
    is_first = torch.arange(x.shape[1], device=x.device) < first_frame[1]
    index = torch.arange(len(x), device=x.device)[:, None] + len(x) * is_first
    return blocks.modulate(x, table.split(x.shape[-1], 1), layer.norm, *into, index=index), index


def _hunyuan_double(block: Any, video: Tensor, text: Tensor, temb: Tensor, mask: Any, tables: Any, *first: Any) -> Any:
    own, index = _modulate(block.norm1, video, temb, first, block.attn)
    both = own, blocks.adaln_zero(block.norm1_context, text, temb, block.attn)
    return blocks.finish_streams(block, video, text, both, index, attention_mask=mask, image_rotary_emb=tables)


def _hunyuan_single(block: Any, video: Tensor, text: Tensor, temb: Tensor, mask: Any, tables: Any, *first: Any) -> Any:
    x, tokens = torch.cat([video, text], 1), video.shape[1]
    (y, gate), index = _modulate(block.norm, x, temb, first, block.attn, block.proj_mlp)
    video, text = blocks.each_part(lambda x: x[:, :tokens], y), blocks.each_part(lambda x: x[:, tokens:], y)
    attended = block.attn(hidden_states=video, encoder_hidden_states=text, attention_mask=mask, image_rotary_emb=tables)
    x = blocks.beside_attention(block, x, y, gate, torch.cat(attended, 1), index)
    return x[:, :tokens], x[:, tokens:]


@taking(attention.USUAL, "image_rotary_emb")
def _hunyuan_attention(attn: Any, video: Any, text: Any, mask: Any, tables: CosSin | None) -> Any:
    if text is None:
        return Decline("no text stream")
    tables, tokens = attention.halved(tables, video), video.shape[1]
    if attn.add_q_proj is None:
        tables = tables and leave_unturned(tables, after=text.shape[1])
        q, k, v = attention.project(attn, blocks.joined(video, text), tables)
        out = attention.attend(attn, q, k, v, mask)
        return out[:, :tokens], out[:, tokens:]
    streams = attention.project(attn, video, tables), attention.project(attn, text, None, added=True)
    if "Video15" not in type(attn.processor).__name__:
        return attention.attend_jointly(attn, streams, mask)
    kept = F.pad(mask, (tokens + text.shape[1] - mask.shape[1], 0), value=True).bool()  # it hides queries too
    if patch_on(attn).quant:
        return attention.attend_jointly(attn, streams, kept[:, None, None], queries=kept[..., None])
    return attention.attend_jointly(attn, streams, kept[:, None, None, :] & kept[:, None, :, None])


def _hunyuan_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    given = sizes.streams() | {"temb": sizes.normal(1, sizes.width)}
    given["image_rotary_emb" if "Single" in cls.__name__ else "freqs_cis"] = sizes.tables(sizes.tokens)
    if "15" in cls.__name__:
        given["attention_mask"] = torch.arange(sizes.words, device=given["temb"].device)[None] < sizes.words - 1
    if "TokenReplace" in cls.__name__:
        given |= {"token_replace_emb": sizes.normal(1, sizes.width), "num_tokens": sizes.tokens // 3}
    return cls(sizes.heads, sizes.head_dim, mlp_ratio=4.0), given


def hunyuan_recipe(cls: type) -> Recipe:
    """HunyuanVideo and 1.5: Flux's blocks, but the text comes last."""
    hunyuan, replaces = library_of(cls), "TokenReplace" in cls.__name__
    run, tables, norm, norms = _hunyuan_double, "freqs_cis", "norm1", "norm2 norm2_context"
    others = "norm1_context ff ff_context"
    if "Single" in cls.__name__:
        run, tables, norm, norms, others = _hunyuan_single, "image_rotary_emb", "norm", "", "proj_mlp act_mlp proj_out"
    names = f"{blocks.STREAMS} temb attention_mask {tables}"
    named = taking(f"{names} {_FIRST_FRAME}") if replaces else taking(names, _FIRST_FRAME)
    block = blocks.step(cls, named(partial(run)), norms + f" {norm}.norm" * replaces, f"{norm} attn {others}")
    processor = getattr(hunyuan, f"HunyuanVideo{'15' * ('15' in cls.__name__)}AttnProcessor2_0")
    attend = attention.step(hunyuan.Attention, _hunyuan_attention, processor)
    return blocks.recipe(cls, _hunyuan_sample, *blocks.ADALN_ZERO, block, attend)


@taking("und_seq gen_seq rotary_emb")
def _cosmos3_layer(layer: Any, text: Tensor, media: Tensor, tables: CosSin) -> tuple[Tensor, Tensor]:
    attn, none = layer.self_attn, (None,) * 4  # no modulation, and no gates
    text_in = blocks.modulate(text, none, layer.input_layernorm, attn)[0]
    text_out, media_out = attn(text_in, blocks.modulate(media, none, layer.input_layernorm_moe_gen, attn)[0], tables)
    text = blocks.finish(text, text_out, none, layer.post_attention_layernorm, layer.mlp)
    return text, blocks.finish(media, media_out, none, layer.post_attention_layernorm_moe_gen, layer.mlp_moe_gen)


@taking("und_seq gen_seq rotary_emb")
def _cosmos3_attention(attn: Any, text: Any, media: Any, tables: CosSin) -> tuple[Tensor, Tensor]:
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


def _cosmos3_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    heads = sizes.head_dim, sizes.heads, max(sizes.heads // 4, 1)
    block = sizes.block or cls(sizes.width, *heads, 3 * sizes.width, False, 1e-6)
    text, media = (sizes.normal(length, block.hidden_size) for length in (sizes.words, sizes.tokens))
    tables = [table.repeat(1, 2) for x in (text, media) for table in sizes.tables(len(x), twice=False)]
    return block, {"gen_seq": media, "und_seq": text, "rotary_emb": tables}


def cosmos3_recipe(cls: type) -> Recipe:
    """A causal text stream and a generated one that sees it, packed, each with its own weights."""
    cosmos = library_of(cls)
    norms = "input_layernorm input_layernorm_moe_gen post_attention_layernorm post_attention_layernorm_moe_gen"
    kinds = cosmos.Cosmos3PackedMoTAttention, _cosmos3_attention, cosmos.Cosmos3AttnProcessor
    mlp = blocks.swiglu_step(cosmos.Cosmos3VLTextMLP, "gate_proj up_proj down_proj", "act_fn", applies=_is_gated)
    block = blocks.step(cls, _cosmos3_layer, norms, "self_attn mlp mlp_moe_gen")
    return blocks.recipe(cls, _cosmos3_sample, block, attention.step(*kinds, others="k_norm_und_for_gen"), mlp)


@taking(f"{blocks.STREAMS} encoder_hidden_states_mask temb image_rotary_emb joint_attention_kwargs modulate_index")
def _qwen_block(block: Any, image: Tensor, text: Tensor, mask: Any, temb: Tensor, turns: Any, *others: Any) -> Any:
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
def _qwen_attention(attn: Any, image: Any, text: Any, other_mask: Any, mask: Tensor | None, turns: Any) -> Any:
    if text is None or other_mask is not None:
        return Decline("no text stream" if text is None else "argument attention_mask")
    tables = [None, None] if turns is None else [attention.from_complex(stream) for stream in turns]
    streams = attention.project(attn, image, tables[0]), attention.project(attn, text, tables[1], added=True)
    mask = None if mask is None else F.pad(mask, (0, image.shape[1]), value=1)[:, None, None]
    return attention.attend_jointly(attn, streams, mask, -1)


def _qwen_sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    """A miniature edits, and has a padded text."""
    block = sizes.block or cls(sizes.width, sizes.heads, sizes.head_dim, zero_cond_t=True)
    turns = [torch.complex(*sizes.tables(length, twice=False)) for length in (sizes.tokens, sizes.words)]
    mask = None if sizes.block else torch.arange(sizes.words)[None] < sizes.words - 1
    given = {"encoder_hidden_states_mask": mask, "temb": sizes.normal(1 + block.zero_cond_t, sizes.width)}
    if block.zero_cond_t:
        given["modulate_index"] = torch.arange(sizes.tokens, device=turns[0].device)[None] * 2 // sizes.tokens
    return block, sizes.streams() | given | {"image_rotary_emb": turns}


def qwen_recipe(cls: type) -> Recipe:
    """Qwen-Image: each stream has complex RoPE tables, and editing has two timesteps."""
    qwen, norms = library_of(cls), "img_norm1 img_norm2 txt_norm1 txt_norm2"
    block = blocks.step(cls, _qwen_block, norms, "attn img_mod img_mlp txt_mod txt_mlp", "zero_cond_t")
    attend = attention.step(qwen.Attention, _qwen_attention, qwen.QwenDoubleStreamAttnProcessor2_0)
    return blocks.recipe(cls, _qwen_sample, block, attend)
