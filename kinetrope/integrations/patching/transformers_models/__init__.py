"""The recipes for transformers' models."""
