"""The arguments of the shuffles, which `kinetrope.ops` explains."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class PackedShuffleCall:
    x: Tensor
    images: Tensor | None  # each image's first token and width; without it, all are `width` wide
    rows: Tensor | None
    width: int
    factor: int
    order: str
    down: bool  # or else up, which is the backward

    @property
    def shape(self) -> tuple[int, int]:
        """Of the result."""
        tokens, channels, area = *self.x.shape, self.factor * self.factor
        return (tokens // area, channels * area) if self.down else (tokens * area, channels // area)


@dataclass
class ImageShuffleCall:
    """A kernel's x is [N,C,H,W]: dense if channels-last, and otherwise dense along W."""

    x: Tensor
    factor: int
    down: bool
    channels_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        *leading, channels, height, width = self.x.shape
        if self.down:
            return *leading, channels * self.factor * self.factor, height // self.factor, width // self.factor
        return *leading, channels // (self.factor * self.factor), height * self.factor, width * self.factor

    @property
    def grid(self) -> tuple[int, ...]:
        """The images, the channels of the fine grid, and the height and width of the coarse one."""
        fine, coarse = (self.x.shape, self.shape) if self.down else (self.shape, self.x.shape)
        return *fine[:2], *coarse[2:]
