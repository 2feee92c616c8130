"""transformers' Llama, Qwen2 and Qwen3, alone or as a VLM's text half: RMS norms, and causal attention with RoPE."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope._torch import child_slots
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.patching._step import Decline, Miniature, PatchedMethod, Recipe, Step, library_of, patch_on
from kinetrope.integrations.patching.transformers_models import _shared as shared
from kinetrope.integrations.patching.transformers_models._decode_cache import DECODE_CACHE, RingLayer, only_grows
from kinetrope.integrations.ring_cache import RingCache

_MASKED = "a padded batch, or a mask of your own"


def _attention(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Decline:
    endless = isinstance(cache, RingCache)
    mask = shared.masking(layer, attention_mask, hidden_states.shape[0])
    if reason := (
        (_ring_obstacle(layer, attention_mask) if endless else _cache_obstacle(cache, layer.layer_idx))
        or shared.attention_obstacle(layer, layer.attention_dropout, True, kwargs, position_embeddings)
        or (mask is None and "attention mask")
        or (attention_mask is None and not endless and _misaligned(hidden_states.shape[1], cache, layer.layer_idx))
    ):
        if endless:
            raise ValueError(f"a RingCache cannot serve this call: {reason}")
        return Decline(reason)

    if endless and layer.layer_idx == 0 and not _count_on(kwargs.get("position_ids"), cache.get_seq_length()):
        raise ValueError("a RingCache numbers the tokens itself, so it cannot take other position_ids")
    assert mask is not None
    q, k, v = shared.project_heads(layer, hidden_states)
    norm: dict[str, Any] = {}
    if "q_norm" in child_slots(layer):  # a failing hasattr takes as long as an op
        if _can_fold(layer.q_norm, layer.k_norm, type(layer)):
            norm = {"norm": "head", "q_weight": layer.q_norm.weight, "k_weight": layer.k_norm.weight}
            norm["eps"] = layer.q_norm.variance_epsilon
        else:
            q, k = layer.q_norm(q).to(v.dtype), layer.k_norm(k).to(v.dtype)
    if endless:
        out = cache._attend(layer.layer_idx, q, k, v, layer.scaling, patch_on(layer).context, partial(_rotate, norm))
    elif (past := _decoding_layer(cache, layer.layer_idx, q, k, v, attention_mask)) is not None:
        out = past.decode(q, k, v, *shared.halves(position_embeddings, layer.head_dim), scale=layer.scaling, **norm)
    else:
        out = _attend(layer, *shared.rotate_halves(q, k, position_embeddings, **norm), v, cache, mask)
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


def _rotate(norm: dict[str, Any], q: Tensor, k: Any, cos: Tensor, sin: Tensor) -> tuple[Tensor, Any]:
    return ops.rope(q, k, cos, sin, **(norm | {"k_weight": None} if k is None else norm))


def _can_fold(q_norm: Any, k_norm: Any, attention: type) -> bool:
    are_stock = all(type(norm).__module__ == attention.__module__ for norm in (q_norm, k_norm))
    are_alike = are_stock and q_norm.variance_epsilon == k_norm.variance_epsilon
    return are_alike and not any(is_hooked(norm, (PatchedMethod,)) for norm in (q_norm, k_norm))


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


def _cache_obstacle(cache: Any, index: int) -> str | None:
    if cache is None or only_grows(cache, slice(index, index + 1)):
        return None
    return f"cache of another kind ({type(cache).__name__})"


def _ring_obstacle(layer: Any, mask: Tensor | None) -> str | None:
    if (rotary := patch_on(layer).context) is None:
        return "it needs a whole Llama, Qwen2 or Qwen3, whose positions count its tokens"
    if rotary.rope_type in ("dynamic", "longrope"):
        return f"the angles of rope_type {rotary.rope_type} change as the text grows"
    if getattr(layer, "sliding_window", None) is not None:
        return "the model has sliding windows of its own"
    return None if mask is None else _MASKED


def _check_ring_mask(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A layer's mask covers only the new tokens, lest it grow with the text. Only the model's own shows the others."""
    mask = args[1] if len(args) > 1 else kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and any(isinstance(x, RingCache) for x in (*args, *kwargs.values())) and not mask.all():
        raise ValueError(f"a RingCache cannot serve this call: {_MASKED}")


def _count_on(positions: Tensor | None, start: int) -> bool:
    if positions is None:
        return True
    return bool((positions == torch.arange(start, start + positions.shape[-1], device=positions.device)).all())


def _misaligned(tokens: int, cache: Any, index: int) -> str | None:
    # Without a mask, SDPA lines several queries up with the first keys, and the ops with the last.
    return "several tokens after a past" if tokens > 1 and cache is not None and cache.get_seq_length(index) else None


def _rotary_of(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if hasattr(module, "inv_freq")), None)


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
    if "VL" not in prefix:
        attention = replace(attention, context=_rotary_of)
    base = getattr(library, f"{prefix}{'Text' * is_qwen2_vl}Model")
    hook = Step("RingCache's mask", base, _check_ring_mask, required=False, is_pre_hook=True)
    steps = shared.rms_norm(getattr(library, f"{prefix}RMSNorm")), attention, hook, *[DECODE_CACHE] * generates
    return Recipe(steps, partial(_miniature, cls if generates else base))
