"""LLaDA2, a mixture-of-experts language model that writes a block at a time by filling in masks."""
