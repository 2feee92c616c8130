"""Other libraries' functions, with their own signatures and meanings, on top of the ops.

DreamZero's stay in their module, `dreamzero`, since it and Wan each have a `rope_apply`.
"""

from kinetrope.ops.compat import dreamzero
from kinetrope.ops.compat.flash_attn import apply_rotary_emb, flash_attn_func, flash_attn_varlen_func
from kinetrope.ops.compat.wan import causal_rope_apply, rope_apply

__all__ = [
    "apply_rotary_emb",
    "causal_rope_apply",
    "dreamzero",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "rope_apply",
]
