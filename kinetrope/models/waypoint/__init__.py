"""Waypoint-1.5, a controllable video world model, and its autoencoder."""

from kinetrope.models.waypoint.config import WaypointConfig
from kinetrope.models.waypoint.taehv import TAEHV
from kinetrope.models.waypoint.transformer import Waypoint

__all__ = ["TAEHV", "Waypoint", "WaypointConfig"]
