"""diffusers' HunyuanVideo and 1.5: Flux's blocks, but the text comes last and is not rotated."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope.integrations._layers import CosSin, leave_unturned
from kinetrope.integrations.patching._step import Decline, Recipe, library_of, patch_on, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes

_FIRST_FRAME = "token_replace_emb num_tokens"  # which the plain blocks are given too, and ignore


def _modulate(layer: Any, x: Tensor, temb: Tensor, first_frame: Sequence[Any], *into: nn.Module) -> tuple[Any, Any]:
    """With `token_replace`, the first frame has a timestep of its own. Also gives each token's row of the vectors."""
    if "TokenReplace" not in type(layer).__name__:
        return blocks.adaln_zero(layer, x, temb, *into), None
    table = layer.linear(layer.silu(torch.cat([temb, first_frame[0]])))
    is_first = torch.arange(x.shape[1], device=x.device) < first_frame[1]
    index = torch.arange(len(x), device=x.device)[:, None] + len(x) * is_first
    return blocks.modulate(x, table.split(x.shape[-1], 1), layer.norm, *into, index=index), index


def _double_block(block: Any, video: Tensor, text: Tensor, temb: Tensor, mask: Any, tables: Any, *first: Any) -> Any:
    own, index = _modulate(block.norm1, video, temb, first, block.attn)
    both = own, blocks.adaln_zero(block.norm1_context, text, temb, block.attn)
    return blocks.finish_streams(block, video, text, both, index, attention_mask=mask, image_rotary_emb=tables)


def _single_block(block: Any, video: Tensor, text: Tensor, temb: Tensor, mask: Any, tables: Any, *first: Any) -> Any:
    x, tokens = torch.cat([video, text], 1), video.shape[1]
    (y, gate), index = _modulate(block.norm, x, temb, first, block.attn, block.proj_mlp)
    video, text = blocks.each_part(lambda x: x[:, :tokens], y), blocks.each_part(lambda x: x[:, tokens:], y)
    attended = block.attn(hidden_states=video, encoder_hidden_states=text, attention_mask=mask, image_rotary_emb=tables)
    x = blocks.beside_attention(block, x, y, gate, torch.cat(attended, 1), index)
    return x[:, :tokens], x[:, tokens:]


@taking(attention.USUAL, "image_rotary_emb")
def _attention(attn: Any, video: Any, text: Any, mask: Any, tables: CosSin | None) -> Any:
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


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    given = sizes.streams() | {"temb": sizes.normal(1, sizes.width)}
    given["image_rotary_emb" if "Single" in cls.__name__ else "freqs_cis"] = sizes.tables(sizes.tokens)
    if "15" in cls.__name__:
        given["attention_mask"] = torch.arange(sizes.words, device=given["temb"].device)[None] < sizes.words - 1
    if "TokenReplace" in cls.__name__:
        given |= {"token_replace_emb": sizes.normal(1, sizes.width), "num_tokens": sizes.tokens // 3}
    return cls(sizes.heads, sizes.head_dim, mlp_ratio=4.0), given


def recipe(cls: type) -> Recipe:
    hunyuan, replaces = library_of(cls), "TokenReplace" in cls.__name__
    run, tables, norm, norms = _double_block, "freqs_cis", "norm1", "norm2 norm2_context"
    others = "norm1_context ff ff_context"
    if "Single" in cls.__name__:
        run, tables, norm, norms, others = _single_block, "image_rotary_emb", "norm", "", "proj_mlp act_mlp proj_out"
    names = f"{blocks.STREAMS} temb attention_mask {tables}"
    named = taking(f"{names} {_FIRST_FRAME}") if replaces else taking(names, _FIRST_FRAME)
    block = blocks.step(cls, named(partial(run)), norms + f" {norm}.norm" * replaces, f"{norm} attn {others}")
    processor = getattr(hunyuan, f"HunyuanVideo{'15' * ('15' in cls.__name__)}AttnProcessor2_0")
    attend = attention.step(hunyuan.Attention, _attention, processor)
    return blocks.recipe(cls, _sample, *blocks.ADALN_ZERO, block, attend)
