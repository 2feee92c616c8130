"""The private names of transformers that the package reads. It does not import transformers."""

import sys
from typing import Any

from kinetrope._torch import untraced

# The method with which `generate` makes its cache.
PREPARE_CACHE = "_prepare_cache_for_generation"


def attention_implementation(layer: Any) -> str:
    return layer.config._attn_implementation


@untraced
def sdpa_is_replaced() -> bool:
    """Whether a tool has put its own function under that name in the attention interface."""
    stock = sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward
    return sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS["sdpa"] is not stock
