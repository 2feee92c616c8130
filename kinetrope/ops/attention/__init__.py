"""Attention over a dense batch and over packed spans."""

from kinetrope.ops.attention.op import attention, merge_attention, quant_applies, varlen_attention

__all__ = ["attention", "merge_attention", "quant_applies", "varlen_attention"]
