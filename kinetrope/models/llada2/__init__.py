"""LLaDA2, a mixture-of-experts language model that writes a block at a time by filling in masks."""

from kinetrope.models.llada2.config import LLaDA2Config
from kinetrope.models.llada2.loop import BlockDenoiseLoop, BlockDenoiseStepStats, BlockForward
from kinetrope.models.llada2.offload import TideOffloadStats
from kinetrope.models.llada2.settings import BlockDenoiseConfig
from kinetrope.models.llada2.transformer import LLaDA2

__all__ = [
    "BlockDenoiseConfig",
    "BlockDenoiseLoop",
    "BlockDenoiseStepStats",
    "BlockForward",
    "LLaDA2",
    "LLaDA2Config",
    "TideOffloadStats",
]
