"""QK norm and rotary position embedding."""

from kinetrope.ops.rope.op import RotaryEmbedding, rope, rope_table, rope_table_2d, rope_with_value_residual

__all__ = ["RotaryEmbedding", "rope", "rope_table", "rope_table_2d", "rope_with_value_residual"]
