"""Kinetrope inside other libraries' models: patches, and MiniMax H3's AdaLN cache."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.integrations.adaln_cache import (
        AdaLNCache as AdaLNCache,
        AdaLNSchedule as AdaLNSchedule,
        AdaLNSidecar as AdaLNSidecar,
    )
    from kinetrope.integrations.attention import register_attention as register_attention
    from kinetrope.integrations.patching import (
        Fallback as Fallback,
        PatchError as PatchError,
        PatchSummary as PatchSummary,
        patch as patch,
        register as register,
        unpatch as unpatch,
    )
    from kinetrope.integrations.ring_cache import RingCache as RingCache

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "adaln_cache": "AdaLNCache AdaLNSchedule AdaLNSidecar",
        "patching": "Fallback PatchError PatchSummary patch register unpatch",
        "attention": "register_attention",
        "ring_cache": "RingCache",
    },
)
