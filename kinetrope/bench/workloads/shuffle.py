"""The pixel shuffles."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case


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


@dataclass(frozen=True)
class Downsample(Workload):
    grids: tuple[tuple[int, int], ...]
    width: int
    factor: int = 2
    order: str = "channel"
    permuted: bool = False

    traits = Traits(lengths=("grids",))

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
            lambda x: pixel_shuffle_downsample(x, self.grids, self.factor, order=self.order, rows=rows),
            least_bytes=bytes_of(x, x, rows),
            backward_kernel=True,
            exact=True,
        )


@dataclass(frozen=True)
class ImageShuffle(Workload):
    batch: int
    channels: int
    height: int
    width: int
    down: bool
    factor: int = 2
    channels_last: bool = False

    traits = Traits(lengths=("batch", "height"))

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


def cases() -> Iterator[Case]:
    yield make_case(
        "pixel_shuffle_downsample",
        "navit",
        Downsample(((78, 138), (74, 74), (34, 46)), 1536, permuted=True),
        {"grids": ((34, 46), (32, 32))},
        {"grids": ((2, 6), (2, 2), (4, 2))},
    )
    yield make_case(
        "pixel_shuffle_downsample",
        "smolvlm",
        Downsample(((32, 32),) * 17, 768, factor=4, order="cell"),
        {"grids": ((32, 32),) * 4},
        {"grids": ((4, 8),) * 2},
    )
    for op, real in (
        ("pixel_shuffle", ImageShuffle(4, 12, 256, 512, down=False)),
        ("pixel_unshuffle", ImageShuffle(4, 3, 512, 1024, down=True)),
    ):
        for name, channels_last in (("waypoint/nchw", False), ("waypoint/channels-last", True)):
            small = {"batch": 2, "height": 4, "width": 144}
            yield make_case(op, name, replace(real, channels_last=channels_last), {"batch": 1}, small)
