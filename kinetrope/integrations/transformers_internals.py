"""The private names of transformers that the package reads. It does not import transformers."""

import inspect
import re
import sys
from functools import cache
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F

from kinetrope._torch import untraced

# The method with which `generate` makes its cache.
PREPARE_CACHE = "_prepare_cache_for_generation"

# Models hand these down to every attention layer, and neither eager attention's result nor SDPA's depends on them.
IDLE_ARGUMENTS = frozenset(
    "position_ids cache_position use_cache return_dict output_attentions output_hidden_states output_router_logits "
    "num_items_in_batch logits_to_keep deterministic".split()
)


def attention_implementation(layer: Any) -> str:
    if torch.compiler.is_compiling():
        return layer.config._attn_implementation
    return object.__getattribute__(layer.config, "_attn_implementation_internal")  # its own takes nine Python calls


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def interface_obstacle(cls: Any) -> str | None:
    """Why models of this class cannot take an attention implementation that they have not heard of."""
    bases = [base for base in cls.__mro__ if hasattr(base, "_supports_sdpa") and base.__name__ != "PreTrainedModel"]
    if any(base.__module__.startswith("transformers.") for base in bases):
        # Only models' own files: a script holds much else, and a notebook or `exec` leaves no source to read.
        bases = [x for x in bases if x.__module__ != "__main__" and hasattr(sys.modules.get(x.__module__), "__file__")]
    if not all(base._can_set_attn_implementation() for base in bases):
        return "it does not go through transformers' attention interface"
    if not (cls._supports_sdpa or cls._supports_flash_attn or cls._supports_flex_attn):
        return "it supports no other attention than its own"
    if any(_goes_by_name(base.__module__) for base in bases):
        return "its code depends on the implementation's name"
    return None


@cache
def _goes_by_name(module: str) -> bool:
    """Whether it tells `sdpa` from other names, or looks the name up in a table of its own."""
    pattern = r"""\._?attn_implementation *(?:[=!]=|in\b|not in\b).*["']sdpa|CLASSES\[.*attn_impl"""
    return re.search(pattern, inspect.getsource(sys.modules[module])) is not None


def sdpa() -> Any:
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"]


@untraced
def sdpa_is_replaced() -> bool:
    """Whether a tool has put its own function under that name in the attention interface, or in torch's place."""
    stock = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
    return sdpa() is not stock or not isinstance(F.scaled_dot_product_attention, BuiltinFunctionType)
