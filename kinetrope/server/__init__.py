"""The live player: an ASGI app that serves a model to browsers, and its page."""

from kinetrope.server.app import PlayApp

__all__ = ["PlayApp"]
