"""diffusers' HunyuanVideo and 1.5: Flux's blocks, but the text comes last and is not rotated."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching import _dit as shared
from kinetrope.integrations.patching._dit import Tables
from kinetrope.integrations.patching._layers import leave_unturned
from kinetrope.integrations.patching._sizes import Sizes
from kinetrope.integrations.patching._step import Call, Decline, Family, library_of


def _double_block(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: Tables | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    block, video, text = call.module, hidden_states, encoder_hidden_states
    video_in, *video_vectors = block.norm1(video, emb=temb)
    text_in, *text_vectors = block.norm1_context(text, emb=temb)
    video_out, text_out = block.attn(
        hidden_states=video_in, encoder_hidden_states=text_in, attention_mask=attention_mask, image_rotary_emb=freqs_cis
    )
    return (
        shared.finish_stream(video, video_out, video_vectors, block.norm2, block.ff),
        shared.finish_stream(text, text_out, text_vectors, block.norm2_context, block.ff_context),
    )


def _single_block(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: Tables | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    block, tokens = call.module, hidden_states.shape[1]
    x = torch.cat([hidden_states, encoder_hidden_states], 1)
    y, gate = block.norm(x, emb=temb)
    expanded = block.act_mlp(block.proj_mlp(y))
    attended = block.attn(
        hidden_states=y[:, :tokens],
        encoder_hidden_states=y[:, tokens:],
        attention_mask=attention_mask,
        image_rotary_emb=image_rotary_emb,
    )
    x = ops.gated_residual(x, block.proj_out(torch.cat([torch.cat(attended, 1), expanded], -1)), gate)
    return x[:, :tokens], x[:, tokens:]


def _attention(
    call: Call,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    **cross_attention_kwargs: Any,
) -> tuple[Tensor, Tensor] | Decline:
    attn, video, text, mask = call.module, hidden_states, encoder_hidden_states, attention_mask
    given, has_own_layers = cross_attention_kwargs.get("image_rotary_emb"), attn.add_q_proj is not None
    if reason := (
        shared.attention_obstacle(call, given, [name for name in cross_attention_kwargs if name != "image_rotary_emb"])
        or (text is None and "no text stream")
        or shared.streams_obstacle(attn, has_own_layers)
    ):
        return Decline(reason)

    tables, tokens = shared.halved(given, video.device), video.shape[1]
    if not has_own_layers:
        tables = None if tables is None else leave_unturned(tables, after=text.shape[1])
        out = shared.attend(attn, *shared.project_stream(attn, torch.cat([video, text], 1), tables), mask)
        return out[:, :tokens], out[:, tokens:]
    if "Video15" in type(attn.processor).__name__:  # whose mask is the text's alone, and hides queries too
        kept = F.pad(mask, (tokens + text.shape[1] - mask.shape[1], 0), value=True).bool()
        mask = kept[:, None, None, :] & kept[:, None, :, None]
    video_qkv = shared.project_stream(attn, video, tables)
    text_qkv = shared.project_stream(attn, text, None, added=True)
    return shared.attend_with_text_last(attn, video_qkv, text_qkv, mask)


def _sample(cls: Any, sizes: Sizes) -> tuple[nn.Module, dict[str, Any]]:
    given = sizes.streams() | {"temb": sizes.normal(1, sizes.width)}
    given["image_rotary_emb" if "Single" in cls.__name__ else "freqs_cis"] = sizes.tables(sizes.tokens)
    if "15" in cls.__name__:
        given["attention_mask"] = torch.arange(sizes.words, device=given["temb"].device)[None] < sizes.words - 1
    return cls(sizes.heads, sizes.head_dim, mlp_ratio=4.0), given


def family(cls: type) -> Family:
    hunyuan = library_of(cls)
    if "Single" in cls.__name__:
        block = shared.block_step(cls, _single_block, "", "norm proj_mlp act_mlp attn proj_out")
    else:
        block = shared.block_step(cls, _double_block, "norm2 norm2_context", "norm1 norm1_context attn ff ff_context")
    processor = getattr(hunyuan, f"HunyuanVideo{'15' * ('15' in cls.__name__)}AttnProcessor2_0")
    attention = shared.attention_step(hunyuan.Attention, _attention, processor)
    return shared.block_family([*shared.ADALN_ZERO, block, attention], partial(_sample, cls))
