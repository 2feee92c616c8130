"""Attention over a dense batch and over packed spans."""

from kinetrope.ops.attention.merge import merge_attention
from kinetrope.ops.attention.op import attention, quant_applies, varlen_attention

__all__ = ["attention", "merge_attention", "quant_applies", "varlen_attention"]
