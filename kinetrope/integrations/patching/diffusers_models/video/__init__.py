"""The recipes for diffusers' video models."""
