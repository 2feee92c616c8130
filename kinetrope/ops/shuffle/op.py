"""Pixel shuffles, of packed images and of NCHW tensors. All are bit-exact."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope._checks import FLOATS, INDICES, check_choice, check_int, check_optional, check_range, check_tensor
from kinetrope._tensors import is_capturing, is_readable
from kinetrope.kernels.shuffle.call import ImageShuffleCall, PackedShuffleCall
from kinetrope.runtime import TRITON, Gradients, Op, own_routes, public

Sizes = tuple[tuple[int, int], ...]
ORDERS = ("channel", "cell")
LARGEST_FACTOR = 64  # a whole cell must fit in a tile

_MOVABLE = (*FLOATS, torch.uint8, torch.int8, torch.int16, *INDICES)


class PackedGrids:
    """`grids`, checked and copied to a device once. Pass it in their place to save that work on every call.

    Attributes:
        sizes: each image's `(height, width)`.
        tokens: their total area.
    """

    def __init__(self, grids: Sequence[Sequence[int]] | Tensor, device: torch.device | str | None = None) -> None:
        self.sizes = read_sizes(grids)
        self.device = torch.empty(0, device=device).device
        self._common_side = math.gcd(*[side for size in self.sizes for side in size])
        widths = [width for height, width in self.sizes if height * width]
        *starts, self.tokens = accumulate([0, *(height * width for height, width in self.sizes if height * width)])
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
    if is_capturing(device):
        # A graph cannot hold a copy from host memory that is about to be freed. It can hold fills.
        return torch.stack([torch.full((), value, device=device) for row in rows for value in row]).view(-1, 2)
    return torch.tensor(rows, device="cpu").to(device, non_blocking=True)


@public
def pixel_shuffle_downsample(
    x: Tensor,
    grids: Sequence[Sequence[int]] | PackedGrids,
    factor: int = 2,
    *,
    order: str = "channel",
    rows: Tensor | None = None,
) -> Tensor:
    """Merge each `factor × factor` cell of tokens into one token: `[T,C]` to `[T/factor², C·factor²]`.

    Args:
        x: images packed one after another, each in raster order.
        grids: their `(height, width)`, multiples of `factor`.
        order: spot `(a, b)` of channel c lands at `c·factor² + a·factor + b` (`"channel"`, as in torch) or at
            `(a·factor + b)·C + c` (`"cell"`, as in most vision connectors).
        rows: a permutation `[T]`. Raster token i is read from `x[rows[i]]`, which undoes a window order on the way.
    """
    if not isinstance(grids, PackedGrids):
        check_tensor("x", x, _MOVABLE)
        grids = PackedGrids(grids, x.device)
    call = PackedShuffleCall(x, grids._images, rows, grids._width, factor, order, True)
    is_covered = isinstance(x, Tensor) and x.shape[:1] == (grids.tokens,)
    if not (is_covered and type(factor) is int and factor > 0) or grids._common_side % factor:
        _check_packed(call)
        for height, width in grids.sizes:
            if height % factor or width % factor:
                raise ValueError(f"grids must hold multiples of factor {factor}, got the grid {height}x{width}")
        if not is_covered:
            raise ValueError(f"x must have the {grids.tokens} tokens that grids covers, got {len(x)}")
    return _PACKED(call)[0]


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


@public
def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """`[..., C, H·factor, W·factor]` to `[..., C·factor², H, W]`, as torch's. Channels-last stays channels-last."""
    return _shuffle_image(x, factor, down=True)


@public
def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """`[..., C·factor², H, W]` to `[..., C, H·factor, W·factor]`, as torch's. Channels-last stays channels-last."""
    return _shuffle_image(x, factor, down=False)


def _packed_twin(call: PackedShuffleCall) -> list[Tensor]:
    """One gather, so that neither direction's work grows with the number of images."""
    x, factor, area = call.x, call.factor, call.factor * call.factor
    first = torch.arange(0, x.shape[0], area, device=x.device)  # where each cell would begin, were cells in order
    start: Any = 0
    width: Any = call.width
    if call.images is not None:
        image = torch.searchsorted(call.images[:, 0].contiguous(), first, right=True) - 1
        start, width = call.images[image].unbind(1)
    within = first - start
    corner = start + within // (factor * width) * (factor * width) + within % (factor * width) // factor
    spot = torch.arange(area, device=x.device)[:, None]
    token = (corner + spot // factor * width + spot % factor).mT.flatten()
    if call.rows is not None:
        token = call.rows[token].clamp(0, max(x.shape[0] - 1, 0))
    cells = x.index_select(0, token).unflatten(0, (x.shape[0] // area, area))
    return [(cells.mT if call.order == "channel" else cells).reshape(call.shape).contiguous()]


def _check_packed(call: PackedShuffleCall) -> None:
    x, images, rows, factor = call.x, call.images, call.rows, call.factor
    check_tensor("x", x, _MOVABLE, "T,C")
    check_int("factor", factor, least=1, most=LARGEST_FACTOR)
    check_choice("order", call.order, ORDERS)
    check_optional("grids", images, INDICES, beside=("x", x))
    tokens = x.shape[0] if call.down else x.shape[0] * factor**2
    check_optional("rows", rows, INDICES, (tokens,), why="one for each token", beside=("x", x))


def _check_rows(call: PackedShuffleCall) -> None:
    rows = call.rows
    if rows is not None and is_readable(rows) and len(rows):
        check_range("rows", rows, 0, len(rows))
        uses = torch.bincount(rows)
        if uses.max() > 1:
            raise ValueError(f"rows must be a permutation, got {int(uses.argmax())} more than once")


def _packed_backward(call: Any, outputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: set[str]) -> Gradients:
    return {"x": _PACKED(replace(call, x=grads[0], down=not call.down), TRITON)[0]}


def _shuffle_image(x: Tensor, factor: int, down: bool, route: str | None = None) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() != 4:
        call = ImageShuffleCall(x, factor, down)
        _check_image(call)
        images = x[None] if x.dim() == 3 else x.flatten(0, -4)
        return _shuffle_image(images, factor, down).reshape(call.shape).contiguous()
    # With one channel both layouts are the same memory, and only the strides say which was meant.
    channels_last = x.stride(1) == 1 and (x.stride(3) != 1 or (x.shape[1] == 1 and x.shape[2] * x.shape[3] > 1))
    if channels_last and not _torch.in_func_transform():  # vmap knows of no such layout
        x = x.contiguous(memory_format=torch.channels_last)
    elif x.stride(3) != 1:
        x = x.contiguous()
    return _IMAGE(ImageShuffleCall(x, factor, down, bool(channels_last)), route)[0]


def _image_twin(call: ImageShuffleCall) -> list[Tensor]:
    if call.x.numel() == 0:
        return [call.x.reshape(call.shape).clone()]  # torch would keep the input's shape
    return [(F.pixel_unshuffle if call.down else F.pixel_shuffle)(call.x, call.factor)]


def _check_image(call: ImageShuffleCall) -> None:
    x, factor, down = call.x, call.factor, call.down
    check_tensor("x", x, _MOVABLE)
    check_int("factor", factor, least=1, most=LARGEST_FACTOR)
    if x.dim() < 3:
        raise ValueError(f"x must have shape [...,C,H,W], got {list(x.shape)}")
    if down and (x.shape[-2] % factor or x.shape[-1] % factor):
        raise ValueError(
            f"x must have sides that are multiples of factor {factor}, got the grid {x.shape[-2]}x{x.shape[-1]}"
        )
    if not down and x.shape[-3] % (factor * factor):
        raise ValueError(f"x must have a multiple of {factor * factor} channels for factor {factor}, got {x.shape[-3]}")


def _fake_image(call: ImageShuffleCall) -> list[Tensor]:
    memory_format = torch.channels_last if call.channels_last else torch.contiguous_format
    return [torch.empty(call.shape, dtype=call.x.dtype, device=call.x.device, memory_format=memory_format)]


def _keep_no_input(call: Any, outputs: list[Tensor]) -> tuple[Any, list[Tensor]]:
    return replace(call, x=None), []


_PACKED = Op(
    "packed_shuffle",
    PackedShuffleCall,
    own_routes(_packed_twin, "forward:plan_packed", "cpu:plan_packed"),
    fake=lambda call: [call.x.new_empty(call.shape)],
    check=_check_packed,
    check_values=_check_rows,
    keep=_keep_no_input,
    backward=_packed_backward,
)
_IMAGE = Op(
    "image_shuffle",
    ImageShuffleCall,
    own_routes(_image_twin, "forward:plan_image", "cpu:plan_image"),
    fake=_fake_image,
    check=_check_image,
    keep=_keep_no_input,
    backward=lambda call, outputs, grads, wanted: {"x": _shuffle_image(grads[0], call.factor, not call.down, TRITON)},
    any_layout=True,
)
