"""Waypoint-1.5, a controllable video world model, and its autoencoder."""
