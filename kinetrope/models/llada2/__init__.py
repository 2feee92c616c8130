"""LLaDA2, a mixture-of-experts language model that writes a block at a time by filling in masks."""

from kinetrope.models.llada2.config import LLaDA2Config

__all__ = ["LLaDA2Config"]
