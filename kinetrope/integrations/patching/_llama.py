"""transformers' Llama text model: RMS norms, and causal attention with half-split RoPE and grouped heads."""

from typing import Any

from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRMSNorm

from kinetrope import ops
from kinetrope.integrations.patching._layers import attention_obstacle, project_heads, rms_norm, rotate_halves
from kinetrope.integrations.patching._ring_cache import RingLayer, only_grows
from kinetrope.integrations.patching._step import Call, Step


def _attention(
    call: Call,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    layer = call.module
    if reason := (
        _cache_obstacle(cache, layer.layer_idx)
        or attention_obstacle(layer, attention_mask, layer.attention_dropout, True, kwargs)
        or _position_obstacle(position_embeddings, hidden_states.shape[1], cache, layer.layer_idx)
    ):
        return call.fall_back(reason, hidden_states, position_embeddings, attention_mask, cache, **kwargs)

    q, k, v = project_heads(layer, hidden_states)
    q, k = rotate_halves(q, k, position_embeddings)
    return layer.o_proj(_attend(call, q, k, v, cache).flatten(-2)), None


def _attend(call: Call, q: Tensor, k: Tensor, v: Tensor, cache: Any) -> Tensor:
    index, scale = call.module.layer_idx, call.module.scaling
    if cache is not None:
        past = cache.layers[index] if index < len(cache.layers) else None
        if isinstance(past, RingLayer):
            if past.serves(k, v):
                return past.attend(q, k, v, scale)
            call.count(f"cache update, after {past.left_for}")
        elif cache.get_seq_length(index):
            call.count("cache update, in the caller's own cache")
        k, v = (x.transpose(1, 2) for x in cache.update(k.transpose(1, 2), v.transpose(1, 2), index))
        k, v = k.to(q.dtype), v.to(q.dtype)  # under autocast, the original code stores float32 keys
    return ops.attention(q, k, v, scale=scale, causal_block=1)


def _cache_obstacle(cache: Any, index: int) -> str | None:
    if cache is None or only_grows(cache, slice(index, index + 1)):
        return None
    return f"cache of another kind ({type(cache).__name__})"


def _position_obstacle(tables: tuple[Tensor, Tensor], tokens: int, cache: Any, index: int) -> str | None:
    if tables[0].requires_grad or tables[1].requires_grad:
        return "learned RoPE tables"
    # Without a mask, SDPA lines several queries up with the first keys, and the ops with the last.
    if tokens > 1 and cache is not None and cache.get_seq_length(index):
        return "several tokens after a past"
    return None


LLAMA = (
    rms_norm(LlamaRMSNorm),
    Step(
        "text attention with RoPE",
        (LlamaAttention,),
        _attention,
        reads=("config", "layer_idx", "head_dim", "scaling", "attention_dropout", "is_causal"),
        children=("q_proj", "k_proj", "v_proj", "o_proj"),
    ),
)
