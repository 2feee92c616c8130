"""Tables of cosines and sines for `rope`, and the module that keeps their frequencies.

A forward pass builds one table for all its layers, so plain PyTorch serves.
"""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from kinetrope._checks import FLOATS, INDICES, check_choice, check_int, check_number, check_tensor, check_type
from kinetrope.ops.rope.op import OptionalKeys, rope
from kinetrope.ops.shuffle.op import PackedGrids, read_sizes, runs_of

_REALS = (*FLOATS, *INDICES, torch.int16, torch.int8, torch.uint8)


def rope_table(positions: Tensor, freqs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """cos and sin, float32 `[..., P]`, of the angles `positions[..., a] · freqs[a]`, joined in axis order.

    The angles are computed in float64 whatever autocast says, so positions have no upper limit.

    Args:
        positions: `[..., A]`, integer or real.
        freqs: a 1-D float64 tensor for each axis. For a CUDA graph, keep them on the positions' device.
    """
    check_tensor("positions", positions, _REALS)
    _check_freqs(freqs)
    if positions.dim() == 0 or positions.shape[-1] != len(freqs):
        raise ValueError(
            f"positions must have shape [..., {len(freqs)}], a column for each of freqs, got {list(positions.shape)}"
        )
    exact = positions.double()
    axes = [exact[..., axis, None] * freq.to(exact.device) for axis, freq in enumerate(freqs)]
    angles = torch.cat(axes, -1) if len(axes) > 1 else axes[0]
    return angles.cos().float(), angles.sin().float()


def _check_freqs(freqs: Sequence[Tensor]) -> None:
    check_type("freqs", freqs, (list, tuple), "be a list with one tensor for each axis")
    if not freqs:
        raise ValueError("freqs must hold at least one tensor, got none")
    for axis, freq in enumerate(freqs):
        check_tensor(f"freqs[{axis}]", freq, [torch.float64], "P")


def rope_table_2d(
    grids: Sequence[Sequence[int]] | PackedGrids,
    head_dim: int,
    *,
    theta: float = 10000.0,
    start: int = 0,
    axes: str = "yx",
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """cos and sin, float32 `[T, head_dim / 2]`, for packed images in raster order.

    Args:
        grids: each image's `(height, width)`.
        head_dim: a multiple of 4. Each axis gets the frequencies `theta**(-4k / head_dim)`, for k below a quarter.
        start: the number of the first row and column.
        axes: `"yx"` puts the row's angles first, `"xy"` the column's.
        device: by default that of `grids` if it is a `PackedGrids`, else torch's.
    """
    sizes = read_sizes(grids)
    check_int("head_dim", head_dim, least=4)
    if head_dim % 4:
        raise ValueError(f"head_dim must be a multiple of 4, got {head_dim}")
    check_number("theta", theta)
    if theta <= 0:
        raise ValueError(f"theta must be positive, got {theta}")
    check_int("start", start, least=-(2**53), most=2**53)
    check_choice("axes", axes, ("yx", "xy"))
    if device is None and isinstance(grids, PackedGrids):
        device = grids.device

    positions = [torch.empty((0, 2), dtype=torch.int64, device=device)]
    for count, height, width in runs_of(sizes):
        y, x = torch.meshgrid(torch.arange(height, device=device), torch.arange(width, device=device), indexing="ij")
        positions.append(torch.stack((y, x) if axes == "yx" else (x, y), -1).flatten(0, 1).repeat(count, 1))
    freq = theta ** (torch.arange(head_dim // 4, dtype=torch.float64, device=device) * (-4 / head_dim))
    return rope_table(torch.cat(positions) + start, [freq, freq])


class RotaryEmbedding(nn.Module):
    """`rope` with its frequencies, one float64 tensor for each axis. Build one `table` for all layers.

    The frequencies follow the model's device, and survive casts and `to_empty`. So in a model that is built on the
    meta device, make them on the CPU.
    """

    _freq_bits: Tensor

    def __init__(self, freqs: Sequence[Tensor], *, interleaved: bool = False) -> None:
        super().__init__()
        _check_freqs(freqs)
        self.interleaved = interleaved
        self._pairs = [len(freq) for freq in freqs]
        # Held as integers, which mixed-precision wrappers leave alone.
        self._given = torch.cat(list(freqs)).detach().view(torch.int64)
        self.register_buffer("_freq_bits", self._given.clone(), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Every move or cast of a model comes through here. Only the move is kept."""
        super()._apply(fn, recurse)
        self._freq_bits = self._given.to(self._freq_bits.device, copy=True)
        return self

    def table(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin for `positions`, which is `[..., axes]`."""
        return rope_table(positions, self._freq_bits.view(torch.float64).split(self._pairs))

    def forward(self, q: Tensor, k: OptionalKeys, cos: Tensor, sin: Tensor) -> tuple[Tensor, OptionalKeys]:
        return rope(q, k, cos, sin, interleaved=self.interleaved)

    def extra_repr(self) -> str:
        return f"pairs={self._pairs}, interleaved={self.interleaved}"
