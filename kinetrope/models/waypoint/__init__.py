"""Waypoint-1.5, a controllable video world model, and its autoencoder."""

from kinetrope.models.waypoint.config import WaypointConfig
from kinetrope.models.waypoint.engine import QUANTS, WorldEngine
from kinetrope.models.waypoint.inputs import CtrlInput
from kinetrope.models.waypoint.pool import World, WorldPool
from kinetrope.models.waypoint.snapshot import Snapshot
from kinetrope.models.waypoint.taehv import TAEHV
from kinetrope.models.waypoint.transformer import Waypoint

__all__ = [
    "QUANTS",
    "TAEHV",
    "CtrlInput",
    "Snapshot",
    "Waypoint",
    "WaypointConfig",
    "World",
    "WorldEngine",
    "WorldPool",
]
