"""Pixel shuffles."""

from .op import PackedGrids, PixelShuffleDownsample, pixel_shuffle, pixel_shuffle_downsample, pixel_unshuffle

__all__ = ["PackedGrids", "PixelShuffleDownsample", "pixel_shuffle", "pixel_shuffle_downsample", "pixel_unshuffle"]
