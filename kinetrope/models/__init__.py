"""Thin model wrappers and patches, built from the ops alone."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kinetrope.models.adaln_cache import (
        AdaLNCache as AdaLNCache,
        AdaLNSchedule as AdaLNSchedule,
        AdaLNSidecar as AdaLNSidecar,
    )
    from kinetrope.models.causal_wan import (
        CausalWan as CausalWan,
        CausalWanConfig as CausalWanConfig,
        CausalWanLoop as CausalWanLoop,
    )
    from kinetrope.models.llada2 import (
        BlockDenoiseConfig as BlockDenoiseConfig,
        BlockDenoiseLoop as BlockDenoiseLoop,
        BlockDenoiseStepStats as BlockDenoiseStepStats,
        BlockForward as BlockForward,
        LLaDA2 as LLaDA2,
        LLaDA2Config as LLaDA2Config,
        TideOffloadStats as TideOffloadStats,
    )
    from kinetrope.models.navit import (
        NaViT as NaViT,
        NaViTConfig as NaViTConfig,
        NaViTPreprocessor as NaViTPreprocessor,
    )
    from kinetrope.models.parallel import shard as shard
    from kinetrope.models.waypoint import (
        QUANTS as QUANTS,
        TAEHV as TAEHV,
        CtrlInput as CtrlInput,
        Snapshot as Snapshot,
        Waypoint as Waypoint,
        WaypointConfig as WaypointConfig,
        World as World,
        WorldEngine as WorldEngine,
        WorldPool as WorldPool,
    )

# Loaded on first use, so that taking one model, or a patch, imports no other.
_EXPORTS = {
    "adaln_cache": ("AdaLNCache", "AdaLNSchedule", "AdaLNSidecar"),
    "causal_wan": ("CausalWan", "CausalWanConfig", "CausalWanLoop"),
    "llada2": (
        "BlockDenoiseConfig",
        "BlockDenoiseLoop",
        "BlockDenoiseStepStats",
        "BlockForward",
        "LLaDA2",
        "LLaDA2Config",
        "TideOffloadStats",
    ),
    "navit": ("NaViT", "NaViTConfig", "NaViTPreprocessor"),
    "parallel": ("shard",),
    "waypoint": (
        "QUANTS",
        "TAEHV",
        "CtrlInput",
        "Snapshot",
        "Waypoint",
        "WaypointConfig",
        "World",
        "WorldEngine",
        "WorldPool",
    ),
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'kinetrope.models' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
