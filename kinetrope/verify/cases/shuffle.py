"""The pixel shuffles."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from kinetrope import ops
from kinetrope.ops.shuffle import formula
from kinetrope.verify.builder import INFOS, Arguments, New, OpInfo, OpWorkload, Pair


def _one_small_grid(call: Arguments) -> Iterator[Arguments]:
    factor = call.get("factor", 2)
    few = {name: call[name][: 6 * factor**2] for name in ("x", "rows") if name in call}
    yield call | few | {"grids": [[2 * factor, 3 * factor]]}


def _a_corner(call: Arguments) -> Iterator[Arguments]:
    yield call | {"x": call["x"][..., : 3 * call["factor"], : 3 * call["factor"]]}


INFOS["pixel_shuffle_downsample"] = OpInfo(
    formula.pixel_shuffle_downsample,
    draws={
        "grids": lambda sizes, call, fill: Pair(ops.PackedGrids(sizes, fill.device), sizes),
        "rows": lambda like, call, fill: fill.permutation(len(like)),
    },
    constants=("rows",),
    variations={"odd-sizes": {"grids": ((3, 9), (6, 3)), "factor": 3, "width": 129}},
    shortened=_one_small_grid,
    backward_kernel=True,
    exact=True,
)
_ODD = {"odd-sizes": {"factor": 3, "channels": 18, "height": 3, "width": 129}}
for _formula in (formula.pixel_shuffle, formula.pixel_unshuffle):
    INFOS[_formula.__name__] = OpInfo(_formula, variations=_ODD, shortened=_a_corner, backward_kernel=True, exact=True)


class Downsample(OpWorkload):
    grids: tuple[tuple[int, int], ...]
    width: int
    factor: int = 2
    order: str = "channel"
    permuted: bool = False

    op, length_fields = "pixel_shuffle_downsample", ("grids",)

    @property
    def tokens(self) -> int:
        return sum(height * width for height, width in self.grids)

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.width}, {len(self.grids)} images"

    def call(self, new: New) -> Arguments:
        x, rows = new(self.tokens, self.width), new(self.tokens, dtype=torch.int64) if self.permuted else None
        return {"x": x, "grids": self.grids, "factor": self.factor, "order": self.order, "rows": rows}


class ImageShuffle(OpWorkload):
    batch: int
    channels: int
    height: int
    width: int
    down: bool
    factor: int = 2
    channels_last: bool = False

    pattern, length_fields = "{batch}×{channels}×{height}×{width}", ("batch", "height")

    @property
    def op(self) -> str:
        return "pixel_unshuffle" if self.down else "pixel_shuffle"

    def call(self, new: New) -> Arguments:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        x = new(self.batch, self.channels, self.height, self.width, memory_format=layout)
        return {"x": x, "factor": self.factor}


_NAVIT = Downsample(((78, 138), (74, 74), (34, 46)), 1536, permuted=True)
_SMOLVLM = Downsample(((32, 32),) * 17, 768, factor=4, order="cell")
ROWS = [
    ("navit", _NAVIT, {"grids": ((34, 46), (32, 32))}, {"grids": ((2, 6), (2, 2), (4, 2))}),
    ("smolvlm", _SMOLVLM, {"grids": ((32, 32),) * 4}, {"grids": ((4, 8),) * 2}),
    *(
        (name, replace(real, channels_last=last), {"batch": 1}, {"batch": 2, "height": 4, "width": 144})
        for real in (ImageShuffle(4, 12, 256, 512, down=False), ImageShuffle(4, 3, 512, 1024, down=True))
        for name, last in (("waypoint/nchw", False), ("waypoint/channels-last", True))
    ),
]
