"""What a workload builds, and the random tensors it builds it from."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from kinetrope.bench.accuracy import Function, Tokenwise


@dataclass(frozen=True)
class Problem:
    """One call of an op on real tensors. Each function takes `inputs`."""

    inputs: tuple[Tensor, ...]
    op: Function
    formula: Function  # judges the op
    least_bytes: int  # each input read once and each output written once
    flops: int = 0  # of matrix products; an op without any is bound by memory
    eager: Function | None = None  # what the models run today, where that is not the formula
    compilable: Function | None = None  # what suits torch.compile best, where that is not `eager`
    checked: Function | None = None  # the op and a look at its effect, where it returns nothing
    tokenwise: Tokenwise | None = None
    peers: dict[str, Callable[[], Function]] = field(default_factory=dict)  # each sets one up, or raises `Absent`
    backward_kernel: bool = False
    exact: bool = False
    judged: bool = True  # against float64; a whole model need only agree with `eager`
    capturable: bool = True  # by a CUDA graph; if one contender is not, none is timed in one
    once: bool = False  # it takes many seconds, so each contender runs once, with no warming up


class Filler:
    """Makes seeded random tensors. On the meta device they cost nothing, so any size can be compiled for."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self._generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device).normal_(
            mean, std, generator=self._generator
        )

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, device=self.device, generator=self._generator)

    def permutation(self, length: int) -> Tensor:
        return torch.randperm(length, device=self.device, generator=self._generator)


class Workload(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    @property
    def shape(self) -> str:
        """The sizes, for a table."""

    def build(self, fill: Filler) -> Problem: ...


def bytes_of(*tensors: Tensor | None) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)
