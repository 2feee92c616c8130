"""Wan, VACE, Animate, SkyReels-V2 and Helios: modulation in float32, QK-norm across heads, interleaved RoPE."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations._layers import CosSin, in_heads
from kinetrope.integrations.patching._step import Recipe, library_of, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks

_TEXT_TOKENS = 512  # in image-to-video, whatever comes before them in the context is the picture


def _layer(block: Any, x: Tensor, temb: Tensor, own: Sequence[Any], cross: Sequence[Any], history: int = 0) -> Tensor:
    """temb is `[B,6,C]` or `[B,S,6,C]`. `own` and `cross` are the attentions' arguments. The history sees no text."""
    vectors = (block.scale_shift_table.to(temb.device) + temb.float()).unbind(-2)
    y, gate, *ffn_vectors = blocks.modulate(x, vectors, block.norm1, block.attn1)
    attended = block.attn1(y, None, *own)
    if type(block.norm2) is nn.Identity:
        x = ops.gated_residual(x, attended, gate)
        y = block.norm2(x)
    else:
        x, y = blocks.join(x, attended, (gate, None, None), block.norm2, block.attn2)
    attended = block.attn2(blocks.each_part(lambda y: y[:, history:], y) if history else y, *cross)
    attended = F.pad(attended, (0, 0, history, 0)) if history else attended
    return blocks.finish(x, attended, [None, *ffn_vectors], block.norm3, block.ffn)


@taking(f"{blocks.STREAMS} temb rotary_emb")
def _block(block: Any, x: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None) -> Tensor:
    return _layer(block, x, temb, (None, tables), (text, None, None))


@taking(f"{blocks.STREAMS} control_hidden_states temb rotary_emb")
def _vace_block(block: Any, video: Tensor, text: Tensor, x: Tensor, temb: Tensor, tables: CosSin | None) -> Any:
    x = _block(block, x if block.proj_in is None else block.proj_in(x) + video, text, temb, tables)
    return None if block.proj_out is None else block.proj_out(x), x


@taking(f"{blocks.STREAMS} temb rotary_emb attention_mask")
def _skyreels_block(block: Any, x: Tensor, text: Tensor, temb: Tensor, tables: CosSin | None, mask: Any) -> Tensor:
    return _layer(block, x, temb.transpose(1, 2) if temb.dim() == 4 else temb, (mask, tables), (text, None, None))


@taking(f"{blocks.STREAMS} temb rotary_emb original_context_length")
def _helios_block(block: Any, x: Tensor, text: Tensor, temb: Tensor, table: Tensor | None, new: Any) -> Tensor:
    history = x.shape[1] - new if block.guidance_cross_attn else 0
    return _layer(block, x, temb, (None, table, new), (text, None, None, new), history)


@taking(f"{attention.USUAL} rotary_emb")
def _attention(attn: Any, x: Any, context: Any, mask: Tensor | None, tables: CosSin | None) -> Tensor:
    picture = None
    if attn.add_k_proj is not None:
        split = context.shape[1] - _TEXT_TOKENS
        picture, context = context[:, :split], context[:, split:]
    # The tables are [1,S,1,D], with each angle twice in a row.
    q, k, v = _project_heads(attn, x, context, tables and (tables[0][:, :, 0, 0::2], tables[1][:, :, 0, 1::2]))
    out = attention.attend(attn, q, k, v, mask, split=context is None)
    if picture is not None:
        if attn.fused_projections:
            k, v = in_heads(attn.to_added_kv(picture).chunk(2, -1), q.shape[-1])
        else:
            k, v = in_heads([attn.add_k_proj(picture), attn.add_v_proj(picture)], q.shape[-1])
        out = out + attention.attend(attn, q, blocks.normed(k, attn.norm_added_k, "token"), v, split=False)
    return attention.project_out(attn, out)


@taking(f"{attention.USUAL} rotary_emb original_context_length")
def _helios_attention(attn: Any, x: Any, context: Any, mask: Tensor | None, table: Tensor | None, new: Any) -> Tensor:
    # One table holds cos and then sin, with each angle twice in a row.
    tables = None if table is None else [half[..., ::2] for half in table.chunk(2, -1)]
    q, k, v = _project_heads(attn, x, context, tables)
    if not attn.is_cross_attention and attn.is_amplify_history and (history := k.shape[1] - new) > 0:
        gain = 1 + attn.history_key_scale.sigmoid() * (attn.max_scale - 1)
        k = torch.cat([k[:, :history] * gain[:, None], k[:, history:]], 1)
    return attention.project_out(attn, attention.attend(attn, q, k, v, mask, split=context is None))


def _project_heads(attn: Any, x: Tensor, context: Tensor | None, tables: CosSin | None) -> tuple[Tensor, ...]:
    source = x if context is None else context
    if not attn.fused_projections:
        projected = attn.to_q(x), attn.to_k(source), attn.to_v(source)
    elif attn.is_cross_attention:
        projected = attn.to_q(x), *attn.to_kv(source).chunk(2, -1)
    else:
        projected = attn.to_qkv(x).chunk(3, -1)
    q, k, v = (each.unflatten(-1, (attn.heads, -1)) for each in projected)
    return *blocks.norm_and_rotate(q, k, (attn.norm_q, attn.norm_k), tables, over="token"), v


def _sample(cls: Any, sizes: blocks.SampleSizes) -> blocks.Sample:
    options: dict[str, Any] = {"cross_attn_norm": True}
    cos, sin = sizes.tables(1, sizes.tokens, 1)
    given = sizes.streams() | {"temb": sizes.vectors(1, 6), "rotary_emb": (cos, sin)}
    if "VACE" in cls.__name__:
        options |= {"apply_input_projection": True, "apply_output_projection": True}
        given["control_hidden_states"] = sizes.normal(1, sizes.tokens, sizes.width)
    elif "SkyReels" in cls.__name__:
        given |= {"temb": sizes.vectors(1, 6, sizes.tokens), "attention_mask": None}
    elif "Helios" in cls.__name__:
        options |= {"guidance_cross_attn": True, "is_amplify_history": True}
        given |= {"rotary_emb": torch.cat([cos, sin], -1)[:, :, 0], "original_context_length": sizes.tokens * 2 // 3}
    elif sizes == blocks.SampleSizes():  # a miniature sees a picture too
        options["added_kv_proj_dim"] = sizes.width
    block = sizes.block or cls(sizes.width, sizes.width * 27 // 10, sizes.heads, **options)
    if block.attn2.add_k_proj is not None:
        given["encoder_hidden_states"] = sizes.normal(1, 257 + _TEXT_TOKENS, sizes.width)  # CLIP's tokens come first
    return block, given


# For each block: its step, its further children, how its attention's classes are named, and their step.
_KINDS: dict[str, tuple[Callable[..., Any], str, str, Callable[..., Any]]] = {
    "WanTransformerBlock": (_block, "", "Wan", _attention),
    "WanVACETransformerBlock": (_vace_block, "proj_in proj_out", "Wan", _attention),
    "SkyReelsV2TransformerBlock": (_skyreels_block, "", "SkyReelsV2", _attention),
    "HeliosTransformerBlock": (_helios_block, "", "Helios", _helios_attention),
}


def recipe(cls: type) -> Recipe:
    run, more, prefix, attend = _KINDS[cls.__name__]
    layer, processor = (getattr(library_of(cls), prefix + part) for part in ("Attention", "AttnProcessor"))
    block = blocks.step(cls, run, "norm1 norm2 norm3", f"attn1 attn2 ffn {more}", "scale_shift_table")
    return blocks.recipe(cls, _sample, block, attention.step(layer, attend, processor, others="to_kv to_added_kv"))
