"""The sizes of images that are packed one after another."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Sizes = tuple[tuple[int, int], ...]


class PackedGrids:
    """`grids`, checked and copied to a device once. Pass it in their place to save that work on every call.

    Attributes:
        sizes: each image's `(height, width)`.
        tokens: their total area.
    """

    def __init__(self, grids: Sequence[Sequence[int]] | Tensor, device: torch.device | str | None = None) -> None:
        self.sizes = read_sizes(grids)
        self.device = torch.empty(0, device=device).device
        self.tokens = 0
        self._common_side = 0  # divides every height and width
        starts, widths = [], []
        for height, width in self.sizes:
            if height * width:
                starts.append(self.tokens)
                widths.append(width)
            self.tokens += height * width
            self._common_side = math.gcd(self._common_side, height, width)
        self._width = widths[0] if widths else 1
        mixed = any(width != self._width for width in widths)
        self._images = _to_device(list(zip(starts, widths, strict=True)), self.device) if mixed else None

    def __repr__(self) -> str:
        return f"PackedGrids({list(self.sizes)}, device={str(self.device)!r})"


def read_sizes(grids: Any) -> Sizes:
    if isinstance(grids, PackedGrids):
        return grids.sizes
    if isinstance(grids, Tensor):
        if not grids.is_cpu:
            raise TypeError(f"grids must be host data, got a tensor on {grids.device}")
        grids = grids.tolist()
    try:
        sizes = tuple((operator.index(height), operator.index(width)) for height, width in grids)
    except (TypeError, ValueError):
        raise TypeError(f"grids must be a sequence of integer (height, width) pairs, got {grids!r:.80}") from None
    for size in sizes:
        if min(size) < 0:
            raise ValueError(f"grids must have no negative size, got {size}")
    return sizes


def runs_of(sizes: Sizes) -> list[tuple[int, int, int]]:
    """`(count, height, width)` of each run of equal images, such as a clip's frames."""
    runs: list[tuple[int, int, int]] = []
    for size in sizes:
        count = runs.pop()[0] if runs and runs[-1][1:] == size else 0
        runs.append((count + 1, *size))
    return runs


def _to_device(rows: list[tuple[int, int]], device: torch.device) -> Tensor:
    if device.type == "cuda" and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        # A graph cannot hold a copy from host memory that is about to be freed. It can hold fills.
        return torch.stack([torch.full((), value, device=device) for row in rows for value in row]).view(-1, 2)
    return torch.tensor(rows, device="cpu").to(device, non_blocking=True)
