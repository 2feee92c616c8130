"""The recipes for transformers' models. `dinov3.py` is a short example."""
