"""diffusers' Qwen-Image: a text and an image stream, each with complex RoPE tables; two timesteps when editing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as qwen
from torch import Tensor, nn

from kinetrope.integrations.patching._step import Decline, Recipe
from kinetrope.integrations.patching.diffusers_models import _shared as shared
from kinetrope.integrations.patching.samples import SampleSizes


def _block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Sequence[Tensor] | None = None,
    joint_attention_kwargs: dict[str, Any] | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    image, text, mask = hidden_states, encoder_hidden_states, encoder_hidden_states_mask
    # When editing, temb holds every sample's timestep and then every sample's zero, which the source pictures take.
    samples, index = len(temb) // 2, None
    if modulate_index is not None:
        index = torch.arange(samples, device=image.device)[:, None] + samples * (modulate_index != 0)
    image_table, text_table = block.img_mod(temb), block.txt_mod(temb[:samples] if block.zero_cond_t else temb)
    image_in, *image_vectors = shared.modulate(image, image_table.chunk(6, -1), block.img_norm1, index)
    text_in, *text_vectors = shared.modulate(text, text_table.chunk(6, -1), block.txt_norm1)
    image_out, text_out = block.attn(
        hidden_states=image_in,
        encoder_hidden_states=text_in,
        encoder_hidden_states_mask=mask,
        image_rotary_emb=image_rotary_emb,
        **(joint_attention_kwargs or {}),
    )
    image = shared.finish_stream(image, image_out, image_vectors, block.img_norm2, block.img_mlp, index)
    text = shared.finish_stream(text, text_out, text_vectors, block.txt_norm2, block.txt_mlp)
    return shared.saturate(text), shared.saturate(image)


def _attention(
    attn: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Any = None,
    attention_mask: Tensor | None = None,
    **cross_attention_kwargs: Any,
) -> tuple[Tensor, Tensor] | Decline:
    image, text, others = hidden_states, encoder_hidden_states, cross_attention_kwargs
    if text is None or attention_mask is not None:
        return Decline("no text stream" if text is None else "argument attention_mask")
    mask, turns = others.pop("encoder_hidden_states_mask", None), others.pop("image_rotary_emb", None)
    if reason := shared.attention_obstacle(attn, turns, others, shared.TWO_STREAMS):
        return Decline(reason)

    tables = [None, None] if turns is None else [torch.view_as_real(stream).unbind(-1) for stream in turns]
    if mask is not None:
        mask = F.pad(mask, (0, image.shape[1]), value=1)[:, None, None]
    return shared.attend_jointly(attn, image, text, mask, tables, text_first=True)


def _miniature() -> tuple[nn.Module, Callable[[], Tensor]]:
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 4, "axes_dims_rope": (2, 2, 4)}
    # The second block shows what the first did to the text.
    model = qwen.QwenImageTransformer2DModel(
        num_layers=2, attention_head_dim=8, num_attention_heads=2, zero_cond_t=True, **sizes
    )
    image, text, mask = torch.randn(1, 6, 4).double(), torch.randn(1, 3, 4).double(), torch.tensor([[1, 1, 0]])
    inputs = image, text, mask, torch.rand(1), [[(1, 2, 2), (1, 1, 2)]]
    return shared.on_native_attention(model, lambda: model(*inputs)[0])


_NORMS, _OTHERS = "img_norm1 img_norm2 txt_norm1 txt_norm2", "attn img_mod img_mlp txt_mod txt_mlp"

_STEPS = (
    shared.block_step(qwen.QwenImageTransformerBlock, _block, _NORMS, _OTHERS, "zero_cond_t"),
    shared.attention_step(Attention, _attention, qwen.QwenDoubleStreamAttnProcessor2_0),
    shared.FINAL_ADALN,
)


def _sample(sizes: SampleSizes) -> shared.Sample:
    block = sizes.block or qwen.QwenImageTransformerBlock(sizes.width, sizes.heads, sizes.head_dim)
    turns = [torch.complex(*sizes.tables(length, twice=False)) for length in (sizes.tokens, sizes.words)]
    given = {"encoder_hidden_states_mask": None, "temb": sizes.normal(1, sizes.width), "image_rotary_emb": turns}
    if block.zero_cond_t:
        given["temb"] = sizes.normal(2, sizes.width)
        given["modulate_index"] = turns[0].new_zeros(1, sizes.tokens, dtype=torch.int64)
    return block, sizes.streams() | given


def recipe(cls: type) -> Recipe:
    found = Recipe(_STEPS, _miniature)
    return found if cls is qwen.QwenImageTransformer2DModel else found.for_a_block(_sample)
