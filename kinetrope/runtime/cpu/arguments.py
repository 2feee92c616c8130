"""How a kernel receives its call: as one block of 64-bit words, whose Numba type knows each word's name and kind.

A tensor's dtype, None, a bool and a `Constant` are part of that type, so the compiler drops the branches that they rule
out. Integers, floats and tuples of integers are read at run time, so no size ever compiles a kernel again.
"""

import hashlib
import struct
from dataclasses import dataclass
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from torch import Tensor

WORD = ir.IntType(64)


@dataclass(frozen=True)
class Constant:
    """An integer that the kernel is compiled for."""

    value: int


class Buffer(types.Type):
    """A tensor's first element."""

    def __init__(self, element: str) -> None:
        self.element = element
        super().__init__(f"Buffer({element})")

    @property
    def itemsize(self) -> int:
        return getattr(torch, self.element).itemsize


class ArgumentBlock(types.Type):
    def __init__(self, values: dict[str, Any]) -> None:
        self.fields: dict[str, tuple[int, Any]] = {}  # the first word, and the type
        words = 0
        for name, value in values.items():
            self.fields[name] = words, _type_of(value)
            words += len(pack(value)) // 8
        super().__init__(f"Arguments_{hashlib.sha256(repr(self.fields).encode()).hexdigest()[:16]}")


def _type_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Buffer(str(value.dtype).removeprefix("torch."))
    if isinstance(value, tuple):
        return types.UniTuple(types.int64, len(value))
    if isinstance(value, bool | Constant):
        return types.literal(getattr(value, "value", value))
    return types.none if value is None else types.float32 if isinstance(value, float) else types.int64


def pack(value: Any) -> bytes:
    if value is None or isinstance(value, bool | Constant):
        return b""
    if isinstance(value, float):
        return struct.pack("f4x", value)
    integers = (value.data_ptr(),) if isinstance(value, Tensor) else value if isinstance(value, tuple) else (value,)
    return struct.pack(f"{len(integers)}q", *integers)


@register_model(Buffer)
@register_model(ArgumentBlock)
class _Pointer(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.IntType(8).as_pointer())


@infer_getattr
class _Fields(AttributeTemplate):
    key = ArgumentBlock

    def generic_resolve(self, arguments: ArgumentBlock, name: str) -> Any:
        return arguments.fields[name][1]


@lower_getattr_generic(ArgumentBlock)
def _read_field(context: Any, builder: Any, arguments: ArgumentBlock, block: Any, name: str) -> Any:
    word, kind = arguments.fields[name]
    if kind == types.none:
        return context.get_dummy_value()
    if isinstance(kind, types.Literal):
        return context.get_constant(kind.literal_type, kind.literal_value)
    place = builder.bitcast(builder.gep(block, [WORD(8 * word)]), context.get_value_type(kind).as_pointer())
    value = builder.load(place, align=8)
    value.set_metadata("invariant.load", builder.module.add_metadata([]))  # or every store would force a reload
    return value
