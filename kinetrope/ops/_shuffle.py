"""Pixel shuffles, of packed images and of NCHW tensors. All are bit-exact."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import kernels
from kinetrope.ops._backend import uses_kernels
from kinetrope.ops._checks import (
    FLOATS,
    INDICES,
    check_choice,
    check_int,
    check_range,
    check_shape,
    check_tensor,
    is_readable,
)
from kinetrope.ops._dispatch import Op, Options
from kinetrope.ops._grids import PackedGrids, runs_of

ORDERS = ("channel", "cell")
LARGEST_FACTOR = 64  # a whole cell must fit in a tile

_MOVABLE = (*FLOATS, torch.uint8, torch.int8, torch.int16, *INDICES)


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
    tensors = (x, grids._images, rows)
    options: Options = (grids._width, factor, order, True)
    if (
        not (isinstance(x, Tensor) and type(factor) is int and factor > 0 and x.shape[:1] == (grids.tokens,))
        or grids._common_side % factor
    ):
        _check_packed(*tensors, *options)
        _refuse_grids(x, grids, factor)
    if uses_kernels(x):
        return _PACKED.kernel(tensors, options)[0]
    _check_packed(*tensors, *options)
    _check_rows(*tensors)
    return _downsample_twin(x, grids, factor, order, rows)


def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """`[..., C, H·factor, W·factor]` to `[..., C·factor², H, W]`, as torch's. Channels-last stays channels-last."""
    return _shuffle_image(x, factor, down=True)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """`[..., C·factor², H, W]` to `[..., C, H·factor, W·factor]`, as torch's. Channels-last stays channels-last."""
    return _shuffle_image(x, factor, down=False)


def _downsample_twin(x: Tensor, grids: PackedGrids, factor: int, order: str, rows: Tensor | None) -> Tensor:
    channels = x.shape[1]
    if rows is not None:
        x = x.index_select(0, rows.clamp(0, max(len(x) - 1, 0)))
    out = x.new_empty((len(x) // factor**2, channels * factor**2))
    start = 0
    for count, height, width in runs_of(grids.sizes):
        end = start + count * height * width
        cells = x[start:end].unflatten(0, (count * height // factor, factor, width // factor, factor))
        cells = cells.permute((0, 2, 4, 1, 3) if order == "channel" else (0, 2, 1, 3, 4))
        out[start // factor**2 : end // factor**2].view(cells.shape).copy_(cells)
        start = end
    return out if grids.sizes else x.reshape(out.shape).clone()


def _refuse_grids(x: Tensor, grids: PackedGrids, factor: int) -> None:
    for height, width in grids.sizes:
        if height % factor or width % factor:
            raise ValueError(f"grids must hold multiples of factor {factor}, got the grid {height}x{width}")
    if len(x) != grids.tokens:
        raise ValueError(f"x must have the {grids.tokens} tokens that grids covers, got {len(x)}")


def _check_packed(
    x: Tensor, images: Tensor | None, rows: Tensor | None, width: int, factor: int, order: str, down: bool
) -> None:
    check_tensor("x", x, _MOVABLE, "T,C")
    check_int("factor", factor, least=1, most=LARGEST_FACTOR)
    check_choice("order", order, ORDERS)
    if images is not None:
        check_tensor("grids", images, INDICES, beside=("x", x))
    if rows is not None:
        check_tensor("rows", rows, INDICES, beside=("x", x))
        check_shape("rows", rows, (len(x) if down else len(x) * factor**2,), why="one for each token")


def _check_rows(x: Tensor, images: Tensor | None, rows: Tensor | None, *options: Any) -> None:
    if rows is not None and is_readable(rows) and len(rows):
        check_range("rows", rows, 0, len(rows))
        uses = torch.bincount(rows)
        if uses.max() > 1:
            raise ValueError(f"rows must be a permutation, got {int(uses.argmax())} more than once")


def _fake_packed(
    x: Tensor, images: Tensor | None, rows: Tensor | None, width: int, factor: int, order: str, down: bool
) -> list[Tensor]:
    tokens, channels, area = *x.shape, factor * factor
    return [x.new_empty((tokens // area, channels * area) if down else (tokens * area, channels // area))]


def _save_packed(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.options = (*inputs[3:-1], not inputs[-1])


def _packed_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    return _PACKED.kernel((grads[0], *ctx.saved_tensors), ctx.options)[0], *[None] * 6


def _shuffle_image(x: Tensor, factor: int, down: bool) -> Tensor:
    if not uses_kernels(x):
        _check_image(x, factor, down)
        if x.numel() == 0:
            return x.reshape(_shuffled_shape(x, factor, down)).clone()  # torch would keep the input's shape
        return F.pixel_unshuffle(x, factor) if down else F.pixel_shuffle(x, factor)
    return _shuffle_image_kernel(x, factor, down)


def _shuffle_image_kernel(x: Tensor, factor: int, down: bool) -> Tensor:
    if x.dim() != 4:
        _check_image(x, factor, down)
        images = x[None] if x.dim() == 3 else x.flatten(0, -4)
        return _shuffle_image_kernel(images, factor, down).reshape(_shuffled_shape(x, factor, down)).contiguous()
    # With one channel both layouts are the same memory, and only the strides say which was meant.
    channels_last = x.stride(1) == 1 and (x.stride(3) != 1 or (x.shape[1] == 1 and x.shape[2] * x.shape[3] > 1))
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    elif x.stride(3) != 1:
        x = x.contiguous()
    return _IMAGE.kernel((x,), (factor, down, bool(channels_last)))[0]


def _shuffled_shape(x: Tensor, factor: int, down: bool) -> tuple[int, ...]:
    *leading, channels, height, width = x.shape
    if down:
        return *leading, channels * factor * factor, height // factor, width // factor
    return *leading, channels // (factor * factor), height * factor, width * factor


def _check_image(x: Tensor, factor: int, down: bool, channels_last: bool = False) -> None:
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


def _fake_image(x: Tensor, factor: int, down: bool, channels_last: bool) -> list[Tensor]:
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    return [torch.empty(_shuffled_shape(x, factor, down), dtype=x.dtype, device=x.device, memory_format=memory_format)]


def _save_image(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.factor, ctx.down = inputs[1:3]


def _image_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    return _shuffle_image_kernel(grads[0], ctx.factor, not ctx.down), None, None, None


_PACKED = Op(
    "packed_shuffle",
    "Tensor x, Tensor? images, Tensor? rows",
    "SymInt width, int factor, str order, bool down",
    planner=lambda: kernels.shuffle.plan_packed,
    fake=_fake_packed,
    check=_check_packed,
    check_values=_check_rows,
)
_IMAGE = Op(
    "image_shuffle",
    "Tensor x",
    "int factor, bool down, bool channels_last",
    planner=lambda: kernels.shuffle.plan_image,
    fake=_fake_image,
    check=_check_image,
    any_layout=True,
)
_PACKED.operator.register_autograd(_packed_backward, setup_context=_save_packed)
_IMAGE.operator.register_autograd(_image_backward, setup_context=_save_image)
