"""The recipes for diffusers' image models."""
