"""Waypoint-1.5, a controllable video world model, and its autoencoder."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.models.waypoint.config import WaypointConfig as WaypointConfig
    from kinetrope.models.waypoint.taehv import TAEHV as TAEHV
    from kinetrope.models.waypoint.transformer import Waypoint as Waypoint

__getattr__, __dir__, __all__ = exports(
    __name__, {"config": "WaypointConfig", "taehv": "TAEHV", "transformer": "Waypoint"}
)
