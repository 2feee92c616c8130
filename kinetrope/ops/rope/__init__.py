"""QK norm and rotary position embedding."""

from kinetrope.ops.rope.op import rope, rope_with_value_residual
from kinetrope.ops.rope.tables import RotaryEmbedding, rope_table, rope_table_2d

__all__ = ["RotaryEmbedding", "rope", "rope_table", "rope_table_2d", "rope_with_value_residual"]
