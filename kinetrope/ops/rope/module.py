"""`rope` as a module, for places where a model holds one."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from kinetrope.ops.rope.op import OptionalKeys, rope
from kinetrope.ops.rope.tables import check_freqs, rope_table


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
