"""The private names of transformers that the package reads. It does not import transformers."""

import sys
from typing import Any

import torch

from kinetrope._torch import untraced

# The method with which `generate` makes its cache.
PREPARE_CACHE = "_prepare_cache_for_generation"


def attention_implementation(layer: Any) -> str:
    if torch.compiler.is_compiling():
        return layer.config._attn_implementation
    return object.__getattribute__(layer.config, "_attn_implementation_internal")  # its own takes nine Python calls


@untraced
def sdpa_is_replaced() -> bool:
    """Whether a tool has put its own function under that name in the attention interface."""
    stock = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"] is not stock
