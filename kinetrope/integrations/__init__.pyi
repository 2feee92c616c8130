from .adaln_cache import AdaLNCache as AdaLNCache, AdaLNSchedule as AdaLNSchedule, AdaLNSidecar as AdaLNSidecar
from .attention import register_attention as register_attention
from .patching import (
    Fallback as Fallback,
    PatchError as PatchError,
    PatchSummary as PatchSummary,
    patch as patch,
    register as register,
    unpatch as unpatch,
)
from .ring_cache import RingCache as RingCache
