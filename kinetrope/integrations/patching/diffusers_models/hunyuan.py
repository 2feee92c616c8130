"""diffusers' HunyuanVideo and 1.5: Flux's blocks, but the text comes last and is not rotated."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._layers import CosSin, leave_unturned
from kinetrope.integrations.patching._step import Decline, Recipe, library_of
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.samples import SampleSizes


def _double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    freqs_cis: CosSin | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, ...]:
    video, text = hidden_states, encoder_hidden_states
    modulated = block.norm1(video, emb=temb), block.norm1_context(text, emb=temb)
    return shared.finish_streams(
        block, video, text, modulated, attention_mask=attention_mask, image_rotary_emb=freqs_cis
    )


def _single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor | None = None,
    image_rotary_emb: CosSin | None = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    tokens = hidden_states.shape[1]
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
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Any = None,
    **cross_attention_kwargs: Any,
) -> tuple[Tensor, Tensor] | Decline:
    video, text, mask = hidden_states, encoder_hidden_states, attention_mask
    if text is None:
        return Decline("no text stream")
    given, has_own_layers = cross_attention_kwargs.pop("image_rotary_emb", None), attn.add_q_proj is not None
    norms = shared.TWO_STREAMS if has_own_layers else shared.ONE_STREAM
    if reason := shared.attention_obstacle(attn, given, cross_attention_kwargs, norms):
        return Decline(reason)

    tables, tokens = shared.halved(given, video.device), video.shape[1]
    if not has_own_layers:
        tables = None if tables is None else leave_unturned(tables, after=text.shape[1])
        out = shared.attend(attn, *shared.project_stream(attn, torch.cat([video, text], 1), tables), mask)
        return out[:, :tokens], out[:, tokens:]
    if "Video15" in type(attn.processor).__name__:  # whose mask is the text's alone, and hides queries too
        kept = F.pad(mask, (tokens + text.shape[1] - mask.shape[1], 0), value=True).bool()
        mask = kept[:, None, None, :] & kept[:, None, :, None]
    return shared.attend_jointly(attn, video, text, mask, (tables, None))


def _sample(cls: Any, sizes: SampleSizes) -> shared.Sample:
    given = sizes.streams() | {"temb": sizes.normal(1, sizes.width)}
    given["image_rotary_emb" if "Single" in cls.__name__ else "freqs_cis"] = sizes.tables(sizes.tokens)
    if "15" in cls.__name__:
        given["attention_mask"] = torch.arange(sizes.words, device=given["temb"].device)[None] < sizes.words - 1
    return cls(sizes.heads, sizes.head_dim, mlp_ratio=4.0), given


def recipe(cls: type) -> Recipe:
    hunyuan = library_of(cls)
    if "Single" in cls.__name__:
        block = shared.block_step(cls, _single_block, "", "norm proj_mlp act_mlp attn proj_out")
    else:
        block = shared.block_step(cls, _double_block, "norm2 norm2_context", "norm1 norm1_context attn ff ff_context")
    processor = getattr(hunyuan, f"HunyuanVideo{'15' * ('15' in cls.__name__)}AttnProcessor2_0")
    attention = shared.attention_step(hunyuan.Attention, _attention, processor)
    return shared.block_recipe(cls, _sample, *shared.ADALN_ZERO, block, attention)
