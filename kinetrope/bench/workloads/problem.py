"""What an op's declaration is made of.

A *workload* is the sizes that describe one call. It builds a *problem*, which is that call on tensors. A *case* is a
model's workload at three scales. *Traits* are the facts about an op that hold at any size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from kinetrope.bench.accuracy import Function, Tokenwise
from kinetrope.bench.peers import SetUps


@dataclass(frozen=True)
class Traits:
    lengths: tuple[str, ...] = ()  # the sizes that stay short in a shrunk form, if `--set` would make it too large
    may_be_zero: tuple[str, ...] = ()  # the sizes that `--set` takes from 0, not 1
    attention: bool = False  # it has attention's main loop, which `inspect` reads
    countable: bool = True  # it runs on meta tensors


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
    unquantised: Function | None = None  # the formula without 8 bits, to tell what they lose
    forward: "Problem | None" = None  # if this one returns that one's gradients, which are then what is judged
    tokenwise: Tokenwise | None = None
    until_frames: Function | None = None  # the part of a world's step that comes before its frames are ready
    peers: SetUps = field(default_factory=dict)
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


@dataclass(frozen=True)
class Workload(ABC):
    """Its `repr` names it in stored results, so its fields must stay as they are."""

    traits: ClassVar = Traits()

    @property
    @abstractmethod
    def shape(self) -> str:
        """The sizes, for a table."""

    @abstractmethod
    def build(self, fill: Filler) -> Problem: ...

    def corner_cases(self) -> list["Workload"]:
        """Calls of the same kind that an untried route might get wrong."""
        return []


@dataclass(frozen=True)
class Case:
    op: str
    name: str  # the model, and after a slash which of its calls
    real: Workload
    medium: Workload  # for timing on a CPU
    small: Workload  # for the interpreter: real widths, few and awkward lengths
    dtype: torch.dtype | None = None  # of a recorded call, as is the count
    count: int = 1

    def __str__(self) -> str:
        return self.id

    @property
    def model(self) -> str:
        return self.name.partition("/")[0]

    @property
    def id(self) -> str:
        return f"{self.op}:{self.name}"

    def with_workloads(self, wrap: Callable[[Workload], Workload]) -> "Case":
        return replace(self, real=wrap(self.real), medium=wrap(self.medium), small=wrap(self.small))


def make_case(op: str, name: str, real: Workload, medium: dict[str, Any], small: dict[str, Any]) -> Case:
    return Case(op, name, real, replace(real, **medium), replace(real, **small))


def bytes_of(*tensors: Tensor | None) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if tensor is not None)
