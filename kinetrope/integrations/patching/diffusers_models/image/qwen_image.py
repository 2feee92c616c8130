"""diffusers' Qwen-Image: a text and an image stream, each with complex RoPE tables; two timesteps when editing."""

from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_qwenimage as qwen
from torch import Tensor

from kinetrope.integrations.patching._step import Decline, Miniature, Recipe, taking
from kinetrope.integrations.patching.diffusers_models import _attention as attention, _blocks as blocks
from kinetrope.integrations.patching.samples import Sample, SampleSizes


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


def _sample(cls: Any, sizes: SampleSizes) -> Sample:
    block = sizes.block or cls(sizes.width, sizes.heads, sizes.head_dim)
    turns = [torch.complex(*sizes.tables(length, twice=False)) for length in (sizes.tokens, sizes.words)]
    given = {"encoder_hidden_states_mask": None, "temb": sizes.normal(1, sizes.width), "image_rotary_emb": turns}
    if block.zero_cond_t:
        given["temb"] = sizes.normal(2, sizes.width)
        given["modulate_index"] = turns[0].new_zeros(1, sizes.tokens, dtype=torch.int64)
    return block, sizes.streams() | given


def recipe(cls: type) -> Recipe:
    norms, others = "img_norm1 img_norm2 txt_norm1 txt_norm2", "attn img_mod img_mlp txt_mod txt_mlp"
    block = blocks.step(qwen.QwenImageTransformerBlock, _block, norms, others, "zero_cond_t")
    attend = attention.step(qwen.Attention, _attention, qwen.QwenDoubleStreamAttnProcessor2_0)
    return blocks.recipe(cls, _sample, block, attend, blocks.FINAL_ADALN, miniature=_miniature)
