"""The ring-buffer KV cache, and attention over it."""

from kinetrope.ops.ring.attention import ring_attention, ring_step
from kinetrope.ops.ring.cache import RingKV

__all__ = ["RingKV", "ring_attention", "ring_step"]
