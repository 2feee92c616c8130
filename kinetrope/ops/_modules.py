"""The ops as modules, for places where a model holds one."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from kinetrope._checks import FLOATS, WIDEST_ROW, check_choice, check_int, check_number, check_tensor
from kinetrope.ops._adaln import NORMS, adaln
from kinetrope.ops._grids import PackedGrids
from kinetrope.ops._rope import OptionalKeys, rope
from kinetrope.ops._rope_tables import check_freqs, rope_table
from kinetrope.ops._shuffle import LARGEST_FACTOR, ORDERS, pixel_shuffle_downsample


class AdaLN(nn.Module):
    """`adaln`. With `affine` it has `nn.LayerNorm`'s or `nn.RMSNorm`'s parameters, and loads their state dicts.

    `bias` defaults to what those have: one for `"layer"`, none for `"rms"`.
    """

    def __init__(
        self,
        width: int,
        *,
        norm: str = "layer",
        affine: bool = False,
        bias: bool | None = None,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("width", width, least=1, most=WIDEST_ROW)
        check_choice("norm", norm, NORMS)
        check_number("eps", eps, least=0)
        self.width, self.norm, self.eps = width, norm, eps
        biased = affine and norm == "layer" if bias is None else bias
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype)) if affine else None
        self.bias = nn.Parameter(torch.zeros(width, device=device, dtype=dtype)) if biased else None

    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, index: Tensor | None = None
    ) -> Tensor:
        check_tensor("x", x, FLOATS)
        if x.shape[-1:] != (self.width,):
            raise ValueError(f"x must have shape [...,{self.width}], got {list(x.shape)}")
        if x.dim() not in (2, 3) and scale is None and shift is None and index is None:
            return self.forward(x.reshape(-1, self.width)).view(x.shape)  # a plain norm takes any rank, as torch's does
        return adaln(x, scale, shift, norm=self.norm, weight=self.weight, bias=self.bias, eps=self.eps, index=index)

    def extra_repr(self) -> str:
        return f"{self.width}, norm={self.norm!r}, affine={self.weight is not None}, eps={self.eps}"


class RotaryEmbedding(nn.Module):
    """`rope` with its frequencies, one float64 tensor for each axis. Build one `table` for all layers.

    The frequencies follow the model's device, and survive casts and `to_empty`. So in a model that is built on the
    meta device, make them on the CPU.
    """

    _freq_bits: Tensor

    def __init__(self, freqs: Sequence[Tensor], *, interleaved: bool = False) -> None:
        super().__init__()
        check_freqs(freqs)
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
