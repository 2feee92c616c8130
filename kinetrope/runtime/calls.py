"""Reading a *call*: the dataclass that spells out an op's arguments for its checks, its routes and torch's schema.

A kernel takes its call's tensors first, in their order there.
"""

from collections.abc import Callable
from dataclasses import fields
from operator import attrgetter
from typing import Any

from torch import Tensor


def tensor_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if field.type in (Tensor, Tensor | None))


def first_tensor(call: Any) -> Tensor:
    """Every call begins with one."""
    return getattr(call, call.__match_args__[0])


def getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """A function that gives these fields of a call, always as a tuple."""
    return attrgetter(*names) if len(names) > 1 else lambda call: tuple(getattr(call, name) for name in names)


def strides_of(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    """The strides of the `axes` axes before the last, with 0 for an axis that is absent or has one entry."""
    if tensor is None:
        return (0,) * axes
    strides = [0 if size == 1 else step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    return (0,) * (axes - len(strides)) + tuple(strides)
