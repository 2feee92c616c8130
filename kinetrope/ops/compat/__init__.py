"""Other libraries' functions, with their own signatures and meanings, on top of the ops.

DreamZero's stay in their module, `dreamzero`, since it and Wan each have a `rope_apply`.
"""

# ruff: noqa: F401
from kinetrope.ops.compat import dreamzero
from kinetrope.ops.compat._arguments import pad_input, unpad_input
from kinetrope.ops.compat._attention import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from kinetrope.ops.compat._rotary import apply_rotary_emb, apply_rotary_emb_kv_, apply_rotary_emb_qkv_
from kinetrope.ops.compat.wan import causal_rope_apply, flash_attention, rope_apply

__all__ = [name for name in dir() if not name.startswith("_") and name != "wan"]
