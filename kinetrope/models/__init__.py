"""Networks built from the ops alone, their configs, and the one loader."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.models.causal_wan import CausalWan as CausalWan, CausalWanConfig as CausalWanConfig
    from kinetrope.models.llada2 import LLaDA2Config as LLaDA2Config
    from kinetrope.models.navit import NaViT as NaViT, NaViTConfig as NaViTConfig
    from kinetrope.models.parallel import shard as shard
    from kinetrope.models.waypoint import TAEHV as TAEHV, Waypoint as Waypoint, WaypointConfig as WaypointConfig

__getattr__, __dir__, __all__ = exports(
    __name__,
    {
        "causal_wan": "CausalWan CausalWanConfig",
        "llada2": "LLaDA2Config",
        "navit": "NaViT NaViTConfig",
        "parallel": "shard",
        "waypoint": "TAEHV Waypoint WaypointConfig",
    },
)
