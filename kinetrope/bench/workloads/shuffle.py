"""The pixel shuffles."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from kinetrope import ops
from kinetrope.bench import formulas
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of


@dataclass(frozen=True)
class Downsample:
    grids: tuple[tuple[int, int], ...]
    width: int
    factor: int = 2
    order: str = "channel"
    permuted: bool = False

    @property
    def tokens(self) -> int:
        return sum(height * width for height, width in self.grids)

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.width}, {len(self.grids)} images"

    def build(self, fill: Filler) -> Problem:
        x = fill.normal(self.tokens, self.width)
        rows = fill.permutation(self.tokens) if self.permuted else None
        grids = ops.PackedGrids(self.grids, fill.device)
        return Problem(
            (x,),
            lambda x: ops.pixel_shuffle_downsample(x, grids, self.factor, order=self.order, rows=rows),
            lambda x: formulas.pixel_shuffle_downsample(x, self.grids, self.factor, order=self.order, rows=rows),
            least_bytes=bytes_of(x, x, rows),
            backward_kernel=True,
            exact=True,
        )


@dataclass(frozen=True)
class ImageShuffle:
    batch: int
    channels: int
    height: int
    width: int
    down: bool
    factor: int = 2
    channels_last: bool = False

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.channels}×{self.height}×{self.width}"

    def build(self, fill: Filler) -> Problem:
        x = fill.normal(self.batch, self.channels, self.height, self.width)
        x = x.contiguous(memory_format=torch.channels_last) if self.channels_last else x
        return Problem(
            (x,),
            partial(ops.pixel_unshuffle if self.down else ops.pixel_shuffle, factor=self.factor),
            lambda x: (F.pixel_unshuffle if self.down else F.pixel_shuffle)(x, self.factor),
            least_bytes=bytes_of(x, x),
            backward_kernel=True,
            exact=True,
        )
