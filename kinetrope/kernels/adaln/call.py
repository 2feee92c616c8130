"""The arguments of the AdaLN ops and their backward, which `kinetrope.ops` explains."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kinetrope.runtime import strides_of


@dataclass
class AdaLNCall:
    """It returns the new x if there is a branch, and then y if there is a norm: quantised, its values and scales."""

    x: Tensor
    branch: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    index: Tensor | None = None
    norm: str | None = None
    eps: float = 0.0
    quantize: torch.dtype | None = None

    @property
    def tables(self) -> tuple[Tensor | None, ...]:
        return self.gate, self.scale, self.shift

    def grid_of(self, table: Tensor) -> tuple[int, int]:
        """The samples and frames that a table has rows for, where there is no index."""
        if table.dim() == 1:
            return 1, 1
        if table.dim() == 2:
            return (table.shape[0], 1) if self.x.dim() == 3 else (1, table.shape[0])
        return table.shape[0], table.shape[1]

    def layout_of(self, table: Tensor | None) -> tuple[int, int, int]:
        """A table's stride between samples, its stride between rows, and how many tokens share a row."""
        if table is None:
            return 0, 0, 1
        if self.index is not None:
            return 0, strides_of(table, 1)[0], 1
        samples, frames = self.grid_of(table)
        sample_stride = table.stride(0) if samples > 1 else 0
        if frames <= 1:
            return sample_stride, 0, 1
        return sample_stride, table.stride(self.x.dim() - 2), self.x.shape[-2] // frames

    @property
    def table_rows(self) -> int:
        """How many rows the index chooses from."""
        return next((len(table) for table in self.tables if table is not None and self.index is not None), 1)

    def layouts(self, *tables: str) -> dict[str, Any]:
        return {f"{name}_layout": self.layout_of(getattr(self, name)) for name in tables}

    def kernel_arguments(self) -> dict[str, Any]:
        """What every kernel along rows takes."""
        index_stride = strides_of(self.index, 1)[0]
        return {"index_stride": index_stride, "table_rows": self.table_rows, "eps": float(self.eps)}


@dataclass
class AdaLNBackwardCall(AdaLNCall):
    """Here x is what was normalised or, without a norm, the gradient that came."""

    x_grad: Tensor | None = None
    y_grad: Tensor | None = None
    conditioning_grads: bool = False
