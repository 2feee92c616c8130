"""Streaming text-to-video with Self-Forcing, LongLive and Causal-Forcing."""
