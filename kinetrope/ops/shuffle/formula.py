"""The formulas of the shuffles."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pixel_shuffle_downsample(
    x: Tensor, grids: Sequence[tuple[int, int]], factor: int = 2, *, order: str = "channel", rows: Tensor | None = None
) -> Tensor:
    channels = x.shape[1]
    images = (x if rows is None else x[rows]).split([height * width for height, width in grids])
    merged = []
    for image, (height, width) in zip(images, grids, strict=True):
        cells = image.reshape(height // factor, factor, width // factor, factor, channels)
        cells = cells.permute((0, 2, 4, 1, 3) if order == "channel" else (0, 2, 1, 3, 4))
        merged.append(cells.reshape(height * width // factor**2, channels * factor**2))
    return merged[0] if len(merged) == 1 else torch.cat(merged)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    return F.pixel_shuffle(x, factor)


def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    return F.pixel_unshuffle(x, factor)
