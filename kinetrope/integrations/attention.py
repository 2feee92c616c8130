"""`attn_implementation="kinetrope"`, for any model of transformers that goes through its attention interface.

A model is written for the implementations that it names. So ours stands in for one of them: it takes that one's masks,
and leaves it every call that it does not understand. That one is `sdpa` where the model has it, and otherwise `eager`.
"""

import sys
import warnings
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope._checks import is_head_dim
from kinetrope._tensors import product_dtype
from kinetrope.integrations import transformers_internals
from kinetrope.integrations._layers import options_for

NAME = "kinetrope"

_UNDERSTOOD = transformers_internals.IDLE_ARGUMENTS | {"softcap", "s_aux", "sliding_window"}
_HAS_SDPA: dict[type, bool] = {}  # by the config's class, which is all that a mask's builder is told of the model


def register_attention() -> str:
    """Make transformers accept `attn_implementation="kinetrope"` in this process, and return that name.

    Padding, causal and sliding-window masks, soft caps and learned sink logits run on `ops.attention`. Any other call
    goes to the model's own attention. A model that cannot take another implementation uses its default, and warns.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    _vet_models()
    return NAME


@cache
def _vet_models() -> None:
    """transformers asks whether a model supports its own implementations, but gives any model a registered one."""
    from transformers import PreTrainedModel

    choose = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose)
    def vetted(model: Any, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
        if requested_attention == NAME:
            if reason := transformers_internals.interface_obstacle(type(model)):
                default = choose(model, None, *args, **kwargs)
                warnings.warn(f"{type(model).__name__} uses {default} attention, not {NAME}: {reason}", stacklevel=2)
                return default
            config = type(model.config)
            _HAS_SDPA[config] = _HAS_SDPA.get(config, True) and transformers_internals.supports_sdpa(model)
        return choose(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = vetted


def _mask(*args: Any, config: Any = None, **kwargs: Any) -> Tensor | None:
    """SDPA's masks are boolean, and absent where causality says all. Eager's are always there, to be added."""
    from transformers.masking_utils import eager_mask, sdpa_mask

    return (sdpa_mask if _HAS_SDPA.get(type(config)) else eager_mask)(*args, config=config, **kwargs)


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
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B,H,S,D]`, and gives `[B,S,H,D]`."""
    (batch, _, queries, head_dim), softcap, sinks = query.shape, kwargs.get("softcap"), kwargs.get("s_aux")
    has_sdpa = _HAS_SDPA.get(type(getattr(module, "config", None)), False)
    causal = queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
    understood = all(name in _UNDERSTOOD or given is None for name, given in kwargs.items())
    plain = understood and not dropout and not kwargs.get("output_attentions")
    fits = is_head_dim(head_dim) and value.shape[-1] == head_dim and len(key) == batch
    options: dict[str, Any] | None = None
    if plain and fits and attention_mask is None:
        options = {"causal_block": 1} if causal else {}
        if causal:  # the other keys are a static cache's empty slots
            key, value = key[:, :, :queries], value[:, :, :queries]
    elif plain and fits and attention_mask.shape[-1] == key.shape[2]:  # type: ignore[union-attr]
        options = options_for(module, attention_mask, batch, kwargs.get("sliding_window"), additive=not has_sdpa)
    if options is None:
        by_sdpa = softcap is None and sinks is None and (has_sdpa or plain)
        stock = transformers_internals.sdpa() if by_sdpa else _eager
        kwargs |= {"dropout": dropout, "scaling": scaling, "is_causal": causal}
        return stock(module, query, key, value, attention_mask, **kwargs)

    dtype = product_dtype(query, value.dtype)
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (query, key, value))
    if sinks is None:
        return ops.attention(q, k, v, scale=scaling, softcap=softcap, **options), None
    # A sink is one more score in each softmax, with a value of zero.
    out, lse = ops.attention(q, k, v, scale=scaling, softcap=softcap, return_lse=True, **options)
    return (out * (lse - sinks).sigmoid()[..., None]).to(dtype), None


def _eager(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    homes = (vars(sys.modules[cls.__module__]) for cls in type(module).__mro__)
    eager = next((home["eager_attention_forward"] for home in homes if "eager_attention_forward" in home), None)
    if eager is None:
        raise ValueError(f'{NAME} attention cannot serve {type(module).__name__}: use attn_implementation="eager"')
    if mask is None and kwargs["is_causal"]:
        mask = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).tril()
    if mask is not None and mask.dtype is torch.bool:
        mask = query.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(query.dtype).min)
    return eager(module, query, key, value, mask, **kwargs)
