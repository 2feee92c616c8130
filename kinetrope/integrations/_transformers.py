"""The private names of transformers that the package reads. It does not import transformers."""

from typing import Any

# The method with which `generate` makes its cache.
PREPARE_CACHE = "_prepare_cache_for_generation"


def attention_implementation(layer: Any) -> str:
    return layer.config._attn_implementation
