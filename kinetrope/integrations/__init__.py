"""Kinetrope inside other libraries' models: patches, and MiniMax H3's AdaLN cache."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.integrations.adaln_cache import (
        AdaLNCache as AdaLNCache,
        AdaLNSchedule as AdaLNSchedule,
        AdaLNSidecar as AdaLNSidecar,
    )
    from kinetrope.integrations.patching import (
        Fallback as Fallback,
        PatchError as PatchError,
        PatchSummary as PatchSummary,
        patch as patch,
        unpatch as unpatch,
    )

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "adaln_cache": "AdaLNCache AdaLNSchedule AdaLNSidecar",
        "patching": "Fallback PatchError PatchSummary patch unpatch",
    },
)
