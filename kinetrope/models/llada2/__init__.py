"""LLaDA2, a mixture-of-experts language model that writes a block at a time by filling in masks."""

from typing import TYPE_CHECKING

from kinetrope._lazy import exports

if TYPE_CHECKING:
    from kinetrope.models.llada2.config import LLaDA2Config as LLaDA2Config

__getattr__, __dir__, __all__ = exports(__name__, {"config": "LLaDA2Config"})
