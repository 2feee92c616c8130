"""`pixel_shuffle_downsample` as a module, for places where a model holds one."""

from collections.abc import Sequence

from torch import Tensor, nn

from kinetrope._checks import check_choice, check_int
from kinetrope.ops.shuffle.grids import PackedGrids
from kinetrope.ops.shuffle.op import LARGEST_FACTOR, ORDERS, pixel_shuffle_downsample


class PixelShuffleDownsample(nn.Module):
    """`pixel_shuffle_downsample` with its factor and channel order."""

    def __init__(self, factor: int = 2, *, order: str = "channel") -> None:
        super().__init__()
        check_int("factor", factor, least=1, most=LARGEST_FACTOR)
        check_choice("order", order, ORDERS)
        self.factor, self.order = factor, order

    def forward(self, x: Tensor, grids: Sequence[Sequence[int]] | PackedGrids, *, rows: Tensor | None = None) -> Tensor:
        return pixel_shuffle_downsample(x, grids, self.factor, order=self.order, rows=rows)

    def extra_repr(self) -> str:
        return f"factor={self.factor}, order={self.order!r}"
