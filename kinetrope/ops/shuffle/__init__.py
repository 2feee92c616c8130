"""Pixel shuffles."""

from kinetrope.ops.shuffle.grids import PackedGrids
from kinetrope.ops.shuffle.op import PixelShuffleDownsample, pixel_shuffle, pixel_shuffle_downsample, pixel_unshuffle

__all__ = ["PackedGrids", "PixelShuffleDownsample", "pixel_shuffle", "pixel_shuffle_downsample", "pixel_unshuffle"]
