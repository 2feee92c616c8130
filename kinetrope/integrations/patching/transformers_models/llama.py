"""transformers' Llama, Qwen2 and Qwen3, alone or as a VLM's text half: RMS norms, and causal attention with RoPE."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, GenerationMixin

from kinetrope import ops
from kinetrope._torch import child_slots
from kinetrope.integrations._methods import stock_code
from kinetrope.integrations.patching._step import Decline, Miniature, Recipe, Step, library_of, patch_on, taking
from kinetrope.integrations.patching.transformers_models import _shared as shared
from kinetrope.integrations.ring_cache import RingCache, RingLayer
from kinetrope.integrations.transformers_internals import PREPARE_CACHE

_MASKED = "a padded batch, or a mask of your own"


def _attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Decline:
    endless, (batch, tokens) = isinstance(cache, RingCache), hidden_states.shape[:2]
    mask = shared.masking(layer, attention_mask, batch)
    if endless:
        reason = _ring_obstacle(layer, cache, attention_mask, kwargs.get("position_ids"))
    else:
        reason = _cache_obstacle(cache, layer.layer_idx, tokens, attention_mask)
    reason = reason or shared.attention_obstacle(layer, layer.attention_dropout, True, kwargs, position_embeddings)
    if reason and endless:
        raise ValueError(f"a RingCache cannot serve this call: {reason}")
    if reason or mask is None:
        return Decline(reason or "attention mask")

    q, k, v = shared.project_heads(layer, hidden_states)
    norm: dict[str, Any] = {}
    if "q_norm" in child_slots(layer):  # a failing hasattr takes as long as an op
        if shared.can_fold(layer.q_norm, layer.k_norm, type(layer)):
            norm = {"norm": "head", "q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight}
            norm["eps"] = layer.q_norm.variance_epsilon
        else:
            q, k = layer.q_norm(q).to(v.dtype), layer.k_norm(k).to(v.dtype)
    if endless:
        out = cache._attend(layer.layer_idx, q, k, v, layer.scaling, **norm)
    elif (past := _decoding_layer(cache, layer.layer_idx, q, k, v, attention_mask)) is not None:
        out = past.decode(q, k, v, *shared.halves(position_embeddings, layer.head_dim), scale=layer.scaling, **norm)
    else:
        q, k = ops.rope(q, k, *shared.halves(position_embeddings, layer.head_dim), **norm)
        out = _attend(layer, q, k, v, cache, mask)
    return layer.o_proj(out.flatten(-2)), None


def _qwen2_vl_attention(
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Decline:
    kwargs["position_ids"] = position_ids
    return _attention(layer, hidden_states, position_embeddings, attention_mask, cache, **kwargs)


def _decoding_layer(cache: Any, index: int, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> RingLayer | None:
    """With gradients on, only the rotated keys show whether a norm's weight needs one."""
    if cache is None or mask is not None or k.shape[1] != 1 or torch.is_grad_enabled() or index >= len(cache.layers):
        return None
    past = cache.layers[index]
    return past if type(past) is RingLayer and past.serves(q, k, v, masked=False) else None


def _attend(layer: Any, q: Tensor, k: Tensor, v: Tensor, cache: Any, mask: dict[str, Any]) -> Tensor:
    index, scale = layer.layer_idx, layer.scaling
    if cache is not None:
        past = cache.layers[index] if index < len(cache.layers) else None
        if isinstance(past, RingLayer):
            if past.serves(q, k, v, masked=mask != {"causal_block": 1} and (bool(mask) or q.shape[1] > 1)):
                return past.attend(q, k, v, scale)
            patch_on(layer).count(f"cache update, after {past.left_for}")
        elif cache.get_seq_length(index):
            patch_on(layer).count("cache update, in the caller's own cache")
        k, v = (x.transpose(1, 2) for x in cache.update(k.transpose(1, 2), v.transpose(1, 2), index))
        k, v = k.to(q.dtype), v.to(q.dtype)  # under autocast, the original code stores float32 keys
    return ops.attention(q, k, v, scale=scale, **mask)


def _cache_obstacle(cache: Any, index: int, tokens: int, mask: Tensor | None) -> str | None:
    if cache is None:
        return None
    if not _only_grows(cache, slice(index, index + 1)):
        return f"cache of another kind ({type(cache).__name__})"
    # Without a mask, SDPA lines several queries up with the first keys, and the ops with the last.
    return "several tokens after a past" if mask is None and tokens > 1 and cache.get_seq_length(index) else None


def _ring_obstacle(layer: Any, cache: RingCache, mask: Tensor | None, positions: Tensor | None) -> str | None:
    if (rotary := cache._rotary) is None:
        return "it needs a whole Llama, Qwen2 or Qwen3, whose positions count its tokens"
    if rotary.rope_type in ("dynamic", "longrope"):
        return f"the angles of rope_type {rotary.rope_type} change as the text grows"
    if getattr(layer, "sliding_window", None) is not None:
        return "the model has sliding windows of its own"
    if mask is not None:
        return _MASKED
    if positions is not None and layer.layer_idx == 0:
        if (positions != cache.get_seq_length() + torch.arange(positions.shape[-1], device=positions.device)).any():
            return "it numbers the tokens itself, so it cannot take other position_ids"
    return None


def _meet_ring_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Only the model has RoPE's frequencies, and a mask of all the text. A layer's covers just the new tokens."""
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    for cache in (x for x in (*args, *kwargs.values()) if isinstance(x, RingCache)):
        if isinstance(mask, Tensor) and not mask.all():
            raise ValueError(f"a RingCache cannot serve this call: {_MASKED}")
        cache._rotary = getattr(model, "rotary_emb", None)


def _only_grows(cache: Any, layers: slice = slice(None)) -> bool:
    """Whether the cache hands back exactly the tokens it was given, with no unused slots and no window."""
    if type(cache) is not DynamicCache or cache.offloading:
        return False
    return all(type(layer) in (DynamicLayer, RingLayer) for layer in cache.layers[layers])


@taking("generation_config model_kwargs generation_mode batch_size max_cache_length")
def _prepare_cache(model: Any, generation_config: Any, model_kwargs: dict[str, Any], *others: Any) -> Any:
    method, given = patch_on(model), model_kwargs.get("cache")
    result = method.original(generation_config, model_kwargs, *others)
    cache: Any = model_kwargs.get("cache")
    if isinstance(given, RingCache):
        return result
    if given is not None:
        method.count("the caller's own cache")
    elif _only_grows(cache):
        # A ring never calls `update`, in which tools compress or quantise the past.
        if any(stock_code(type(each), "update").replaced(each) for each in (cache, *cache.layers[:1])):
            method.count("update was replaced")
        else:
            cache.layers[:] = [RingLayer() for _ in cache.layers]
    elif cache is not None:
        method.count(f"cache_implementation is {generation_config.cache_implementation}")
    return result


DECODE_CACHE = Step("decode cache", GenerationMixin, _prepare_cache, PREPARE_CACHE, always=True)


def _miniature(cls: Any) -> Miniature:
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    options: dict[str, Any] = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "mlp_only_layers": [0]}
    if "VL" in cls.__name__:
        options["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    model = cls(cls.config_class(**sizes, **heads, **options, attn_implementation="sdpa"))
    positions = {"position_ids": torch.randint(9, (3, 1, 5))} if "VL" in cls.__name__ else {}
    return shared.miniature(model, input_ids=torch.tensor([[2, 5, 7, 1, 3]]), **positions)


def recipe(cls: type) -> Recipe:
    library = library_of(cls)
    prefix = cls.__name__.removesuffix("ForCausalLM").removesuffix("Model").removesuffix("DecoderLayer")
    is_qwen2_vl, generates = prefix.startswith(("Qwen2VL", "Qwen2_5_VL")), cls.__name__.endswith("ForCausalLM")
    prefix = prefix.removesuffix("Text") if is_qwen2_vl else prefix
    layer, run = getattr(library, f"{prefix}Attention"), _qwen2_vl_attention if is_qwen2_vl else _attention
    children = "q_proj k_proj v_proj o_proj" + " q_norm k_norm" * prefix.startswith("Qwen3")
    reads = "layer_idx", "scaling", "attention_dropout"
    attention = shared.attention_step("text attention with RoPE", layer, run, children, *reads)
    base = getattr(library, f"{prefix}{'Text' * is_qwen2_vl}Model")
    steps = [shared.rms_norm(getattr(library, f"{prefix}RMSNorm")), attention, *[DECODE_CACHE] * generates]
    if "VL" not in prefix:  # a VL model's positions do not count its tokens
        steps.append(Step("RingCache", base, _meet_ring_cache, required=False, is_pre_hook=True))
    return Recipe(tuple(steps), partial(_miniature, cls if generates else base))
