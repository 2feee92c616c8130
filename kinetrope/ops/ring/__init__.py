"""The ring-buffer KV cache, and attention over it."""

from kinetrope.ops.ring.attention import ring_attention
from kinetrope.ops.ring.cache import RingKV
from kinetrope.ops.ring.step import ring_step

__all__ = ["RingKV", "ring_attention", "ring_step"]
