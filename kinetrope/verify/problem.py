"""A *workload* is the sizes that describe one call. It builds a *problem*, which is that call on tensors. A *case* is a
model's workload at three scales.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, dataclass_transform

import torch
from torch import Tensor

from kinetrope.runtime.context import backend
from kinetrope.verify.accuracy import Function, Tokenwise
from kinetrope.verify.hard import USUAL


@dataclass(frozen=True)
class Problem:
    """One call of an op on real tensors. Each function takes `inputs`."""

    inputs: tuple[Tensor, ...]
    op: Function
    formula: Function  # judges the op
    least_bytes: int  # each input read once and each output written once
    flops: int = 0  # of matrix products; an op without any is bound by memory
    workload: Any = None
    arguments: dict[str, Any] = field(default_factory=dict)  # by name, as the formula takes them
    checked: Function | None = None  # the op and a look at its effect, where its result cannot be judged as it is
    without_8_bits: "Callable[[], Problem] | None" = None  # the same call, to tell what they lose
    tokenwise: Tokenwise | None = None
    backward_kernel: bool = False
    exact: bool = False
    capturable: bool = True  # by a CUDA graph; if its formula or a peer is not, nothing is timed in one
    input: str = USUAL


@dataclass
class Filler:
    """Makes seeded random tensors. On the meta device they cost nothing, so any size can be compiled for."""

    device: torch.device
    dtype: torch.dtype
    seed: int = 0
    rounds: bool = True  # to 8 bits, where a call asks for that
    input: str = USUAL  # or the name of a hard one

    def __post_init__(self) -> None:
        self._generator = None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(self.seed)

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        empty = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        return empty.normal_(mean, std, generator=self._generator)

    def integers(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, device=self.device, generator=self._generator)

    def permutation(self, length: int) -> Tensor:
        return torch.randperm(length, device=self.device, generator=self._generator)


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Workload:
    """Each kind is a frozen dataclass. Its `repr` names it in stored results, so its fields must stay as they are."""

    op: ClassVar[Any]  # its name, if it is one op's
    pattern: ClassVar[str]  # of its shape, with the fields' names in braces
    length_fields: ClassVar[tuple[str, ...]] = ()  # which stay short in a shrunk form, if `--set` makes it too large
    may_be_zero: ClassVar[tuple[str, ...]] = ()  # the fields that `--set` takes from 0, not 1

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True)(cls)

    @property
    def shape(self) -> str:
        """The sizes, for a table."""
        return self.pattern.format_map(vars(self))

    def build(self, fill: Filler) -> Problem:
        raise NotImplementedError

    def least_bytes(self, dtype: torch.dtype) -> int:
        """From a call without memory, so that sizes which the op refuses are refused at once, in its own words."""
        problem = self.build(Filler(torch.device("meta"), dtype))
        with backend("torch"):
            problem.op(*problem.inputs)
        return problem.least_bytes


class UserFunction(NamedTuple):
    name: str  # as `--with` takes it
    function: Callable[..., Any]


@dataclass(frozen=True)
class Case:
    op: str
    name: str  # the model, and after a slash which of its calls
    real: Workload
    medium: Workload  # for timing on a CPU
    small: Workload  # for the interpreter: real widths, few and awkward lengths
    dtype: torch.dtype | None = None  # of a recorded call, as is the count
    count: int = 1
    chosen_by: tuple[str, ...] = ()  # the options that a command needs to find it, besides its op and name
    user: UserFunction | None = None  # which runs in the op's place
    inputs: tuple[str, ...] = (USUAL,)  # on which it is verified

    def __str__(self) -> str:
        return self.id

    @property
    def model(self) -> str:
        return self.name.partition("/")[0]

    @property
    def id(self) -> str:
        return f"{self.op}:{self.name}"

    def with_workloads(self, wrap: Callable[[Workload], Workload]) -> "Case":
        """Those that are timed."""
        return replace(self, real=wrap(self.real), medium=wrap(self.medium))


def make_case(op: str, name: str, real: Workload, medium: dict[str, Any], small: dict[str, Any]) -> Case:
    return Case(op, name, real, replace(real, **medium), replace(real, **small))


def tensors_in(*values: Any) -> Iterator[Tensor]:
    """At any depth of lists and tuples. All else is passed over."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def bytes_of(*values: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values))
