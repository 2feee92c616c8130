"""Random weights and inputs for one block of another library's model."""

import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from kinetrope.integrations.patching.samples import SampleSizes, sample_of
from kinetrope.verify.problem import Filler


def share_weights(blocks: Sequence[nn.Module], fill: Filler, in_float32: Collection[str] = ()) -> None:
    """Fills copies of a block that are on the meta device."""
    weights = {}
    for name, like in blocks[0].state_dict().items():
        gain, wide = like.dim() == 1 and name.endswith("weight"), {*name.split(".")} & {*in_float32}
        weights[name] = fill.normal(
            *like.shape, mean=float(gain), std=like.shape[-1] ** -0.5, dtype=torch.float32 if wide else None
        )
    for block in blocks:
        block.load_state_dict(weights, assign=True)


def arguments_for(block: nn.Module, tokens: int, words: int, fill: Filler) -> dict[str, Any]:
    """For one sample, with `words` tokens of text where that is a stream of its own."""
    attention: Any = next(part for part in block.modules() if "Attention" in type(part).__name__)
    if sample := sample_of(type(block)):
        sizes = vars(attention)
        heads = sizes.get("heads") or sizes.get("num_heads") or sizes["num_attention_heads"]
        width = sizes.get("inner_dim") or next(attention.children()).out_features
        with torch.device("meta"):
            return sample(SampleSizes(heads, width // heads, tokens, words, fill.normal, block))[1]

    # transformers' layers all use the same few names.
    names = inspect.signature(block.forward).parameters
    width = next(part.in_features for part in attention.modules() if isinstance(part, nn.Linear))
    packed = "cu_seqlens" in names
    angles = fill.normal(tokens, attention.head_dim // 2, dtype=torch.float32).repeat(1, 2)
    tables = [(table[None] if attention.is_causal else table).to(fill.dtype) for table in (angles.cos(), angles.sin())]
    given = {
        "hidden_states": fill.normal(*[1] * (not packed), tokens, width),
        "attention_mask": None,
        "cu_seqlens": torch.tensor([0, tokens], dtype=torch.int32, device=fill.device),
        "position_embeddings": tuple(tables),
    }
    return {name: value for name, value in given.items() if name in names}
