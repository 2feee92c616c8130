"""Compiling a CPU kernel, keeping it on disk, and running it on torch's own threads.

Numba's `prange` would start a second pool, whose idle threads spin on the cores that torch's next product needs.
torch's stable C interface has a parallel loop instead, and a compiled kernel is just the callback that it takes.

A kernel receives its call as one block of 64-bit words, whose Numba type knows each word's name and kind. A tensor's
dtype, None, a bool and a `Constant` are part of that type, so the compiler drops the branches that they rule out.
Integers, floats and tuples of integers are read at run time, so no size ever compiles a kernel again.
"""

import ctypes
import hashlib
import mmap
import os
import platform
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from threading import Event
from types import FunctionType, SimpleNamespace
from typing import Any

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, lower_getattr_generic, models, register_model
from torch import Tensor

from kinetrope.runtime.context import hooked
from kinetrope.runtime.launch import Allocator, Launch, Plan, Runner, allocator, filling, tensor_names

WORD = ir.IntType(64)
_LEAST_ELEMENTS_PER_THREAD = 32_768  # below it, waking a thread takes longer than its share; torch's own figure
_HUGE_PAGE = 2**21

_FORKED = Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_FORKED.set)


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
            words += len(_pack(value)) // 8
        super().__init__(f"Arguments_{hashlib.sha256(repr(self.fields).encode()).hexdigest()[:16]}")


def _type_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Buffer(str(value.dtype).removeprefix("torch."))
    if isinstance(value, tuple):
        return types.UniTuple(types.int64, len(value))
    if isinstance(value, bool | Constant):
        return types.literal(getattr(value, "value", value))
    return types.none if value is None else types.float32 if isinstance(value, float) else types.int64


def _pack(value: Any) -> bytes:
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


def check_usable() -> None:
    if numba.config.DISABLE_JIT:
        raise ImportError("NUMBA_DISABLE_JIT is set")
    if platform.machine().lower() in ("x86_64", "amd64") and not binding.get_host_cpu_features().get("f16c"):
        raise ImportError("this CPU cannot convert float16")
    _parallel_for()


def prepare(function: Callable[..., None], names: Sequence[str], x: Tensor, rows: int, **sizes: Any) -> Runner:
    """A function of tensors that runs `function(first, end, arguments)` over `rows` rows, which together cover x.

    Its arguments are those tensors, under these `names`, and the `sizes`.
    """
    if x.is_meta or x.numel() == 0:
        return lambda *tensors: None
    launch = Launch(SimpleNamespace(__name__=function.__name__, arg_names=names), rows, sizes)
    packed_sizes, least_rows = b"".join(map(_pack, sizes.values())), -(-_LEAST_ELEMENTS_PER_THREAD * rows // x.numel())
    parallel_for, address, layout = _parallel_for(), 0, struct.Struct("")

    def run(*tensors: Tensor | None) -> None:
        nonlocal address, layout
        pointers = [tensor.data_ptr() for tensor in tensors if tensor is not None]
        if not address:
            layout = struct.Struct(f"{len(pointers)}q{len(packed_sizes)}s")
            address = _compile(function, ArgumentBlock(dict(zip(names, tensors, strict=True)) | sizes)).address
        if 0 in pointers:
            for name, tensor in launch.named(tensors).items():
                if tensor.numel() and not tensor.data_ptr():
                    raise ValueError(f"{name} has no memory: its storage was freed")
        block = layout.pack(*pointers, packed_sizes)
        # GNU OpenMP hangs in a forked child once the parent has used it.
        parallel_for(0, rows, rows if _FORKED.is_set() else least_rows, address, block)

    return hooked(launch, run)


def plan(
    function: Callable[..., None], call: Any, rows: int, outputs: Mapping[str, Allocator | None], **sizes: Any
) -> Plan:
    """For an op that is one launch, on its call's tensors and fresh outputs."""
    names = tensor_names(type(call))
    launch = prepare(function, (*names, *outputs), getattr(call, names[0]), rows, **sizes)
    return filling(launch, call, *outputs.values())


def plan_rows(function: Callable[..., None], call: Any, outputs: Mapping[str, Allocator | None], **sizes: Any) -> Plan:
    """For a kernel over the rows of the call's x `[B,S,C]` or `[T,C]`. It is also given x's `length` and `width`."""
    x = call.x
    return plan(function, call, x.shape[:-1].numel(), outputs, length=x.shape[-2], width=x.shape[-1], **sizes)


def fresh(like: Tensor, shape: Sequence[int] | None = None, **options: Any) -> Allocator:
    """`allocator`, asking Linux for huge pages as numpy does. Faulting in small ones takes longer than the kernels."""
    new = allocator(like, shape, **options)
    size = allocator(like, shape, **{**options, "device": "meta"})().nbytes
    if size < 2 * _HUGE_PAGE or sys.platform != "linux" or not like.is_cpu:
        return new
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def new_in_huge_pages() -> Tensor:
        tensor = new()
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        advise(tensor.data_ptr() + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)
        return tensor

    return new_in_huge_pages


@cache
def _compile(function: Any, arguments: ArgumentBlock) -> Any:
    # Each variant gets files of its own. Processes that add to one index at once can pair a key with another's code,
    # and Numba does not notice a change in the files that a kernel imports.
    variant = FunctionType(function.__code__, function.__globals__)
    folder = Path(function.__code__.co_filename).parent
    variant.__qualname__ = f"{function.__name__}_{arguments.name.removeprefix('Arguments_')}_{_build_digest(folder)}"
    signature = numba.void(numba.int64, numba.int64, arguments)
    with suppress(RuntimeError, OSError, EOFError, UnpicklingError):  # there is nowhere to write, or a file is damaged
        return numba.cfunc(signature, cache=True, error_model="numpy")(variant)
    return numba.cfunc(signature, error_model="numpy")(variant)


@cache
def _build_digest(family: Path) -> str:
    files = sorted([*Path(__file__).parent.glob("*.py"), *family.glob("*.py")])
    sources = b"".join(file.read_bytes() for file in files)
    return hashlib.sha256(sources + binding.get_host_cpu_features().flatten().encode()).hexdigest()[:8]


@cache
def _parallel_for() -> Any:
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    function = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name)).torch_parallel_for
    function.argtypes = *[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p
    return function
