"""Pixel shuffles."""
