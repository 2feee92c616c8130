"""flash-attn 2's functions."""

from kinetrope.ops.compat._attention import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from kinetrope.ops.compat._kv_cache import flash_attn_with_kvcache
from kinetrope.ops.compat._padding import pad_input, unpad_input
from kinetrope.ops.compat._rotary import apply_rotary_emb, apply_rotary_emb_kv_, apply_rotary_emb_qkv_

__all__ = [
    "apply_rotary_emb",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "pad_input",
    "unpad_input",
]
