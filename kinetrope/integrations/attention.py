"""`attn_implementation="kinetrope"`, for any model of transformers that goes through its attention interface."""

import sys
from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations._masks import options_for

NAME = "kinetrope"


def register_attention() -> str:
    """Make transformers accept `attn_implementation="kinetrope"` in this process, and return that name.

    Padding, causal and sliding-window masks, soft caps and learned sink logits run on `ops.attention`. Any other call
    goes to transformers' own attention.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])
    return NAME


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes `[B,H,S,D]`, and gives `[B,S,H,D]`."""
    (batch, _, queries, head_dim), softcap, sinks = query.shape, kwargs.get("softcap"), kwargs.get("s_aux")
    causal = queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    options: dict[str, Any] | None = {"causal_block": 1} if causal else {}
    if attention_mask is not None:
        options = options_for(module, attention_mask, batch, kwargs.get("sliding_window"))
    elif causal:  # the other keys are a static cache's empty slots
        key, value = key[:, :, :queries], value[:, :, :queries]

    covered = head_dim % 8 == 0 and head_dim <= 256 and value.shape[-1] == head_dim
    if options is None or dropout or not covered or kwargs.get("position_bias") is not None:
        return _stock(module, query, key, value, attention_mask, causal, dropout=dropout, scaling=scaling, **kwargs)
    dtype = torch.get_autocast_dtype(query.device.type) if torch.is_autocast_enabled(query.device.type) else value.dtype
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
    if sinks is None:
        return ops.attention(q, k, v, scale=scaling, softcap=softcap, **options), None
    # A sink is one more score in each softmax, with a value of zero.
    out, lse = ops.attention(q, k, v, scale=scaling, softcap=softcap, return_lse=True, **options)
    return (out * (lse - sinks).sigmoid()[..., None]).to(dtype), None


def _stock(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool, **kwargs: Any) -> Any:
    from transformers import AttentionInterface

    if kwargs.get("softcap") is None and kwargs.get("s_aux") is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, is_causal=causal, **kwargs)
    if mask is None and causal:
        mask = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    if mask is not None and mask.dtype is torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, value, mask, **kwargs)
