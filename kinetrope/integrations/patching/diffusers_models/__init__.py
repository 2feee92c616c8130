"""The recipes for diffusers' models. `sd3.py` is a short example."""
