"""Generating text with LLaDA2: the denoising loop, the passes that serve it, and expert offload."""
