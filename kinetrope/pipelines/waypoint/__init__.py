"""Waypoint's worlds: the pool that steps them, their controls and their snapshots."""
