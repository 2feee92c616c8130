"""Interpreting and compiling kernels without a GPU.

This is the only module that touches Triton's private names. Each patch lasts for one call, under a lock.
"""

import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch
import triton.compiler.code_generator  # noqa: F401  (first imported while interpreting, it loses tl.static_assert)
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import Autotuner, JITFunction, driver, interpreter

from kinetrope.runtime.context import TRITON_LOCK
from kinetrope.runtime.targets import Target

# Sees each memory access before it happens: the program, the byte addresses of its unmasked lanes, and whether it is
# a store. For an atomic, that is None.
Observer = Callable[[int, np.ndarray, bool | None], None]

# libdevice's functions that torch names or defines otherwise.
_NOT_AS_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("rint", "nearbyint"), torch.round),
    "llrint": lambda x: x.round().long(),
    "round": lambda x: (x.double() + x.sign() / 2).trunc().to(x.dtype),
    "remainder": lambda x, y: x - y * (x / y).round(),
    "fma": lambda a, b, c: (a.double() * b + c).to(c.dtype),
}


def interpret(launch: Any, tensors: tuple[Tensor | None, ...], observer: Observer | None = None) -> None:
    """Run a launch on CPU tensors, one program after another."""
    given = dict(zip(launch.kernel.arg_names, tensors, strict=False), **launch.arguments)
    interpret_grid(launch.kernel, (launch.programs,), given, observer)


@contextmanager
def catching_launches(
    launch: Callable[[Any, tuple[int, ...], dict[str, Any], Callable[[Target], Any]], None],
) -> Iterator[None]:
    """Hand anyone's `kernel[grid](...)` to `launch`, with its arguments by name and a function that compiles it.

    Autotuning takes its first config.
    """
    stock = JITFunction.run

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        def compile_for(target: Target) -> Any:
            with absent_gpu(target):
                return stock(kernel, *args, grid=grid, warmup=True, **kwargs)

        if warmup:
            return stock(kernel, *args, grid=grid, warmup=True, **kwargs)
        bound = inspect.signature(kernel.fn).bind(*args, **{k: v for k, v in kwargs.items() if k in kernel.arg_names})
        bound.apply_defaults()
        launch(kernel, tuple(grid(bound.arguments) if callable(grid) else grid), bound.arguments, compile_for)

    def run_untuned(tuner: Any, *args: Any, **kwargs: Any) -> None:
        config = tuner.configs[0]
        if config.pre_hook is not None:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False), **kwargs, **config.all_kwargs()))
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())

    with TRITON_LOCK, ExitStack() as undo:
        _set(undo, JITFunction, run=run)
        _set(undo, Autotuner, run=run_untuned)
        yield


@contextmanager
def with_libdevice(kernel: Any) -> Iterator[None]:
    """Let an interpreted kernel call NVIDIA's maths library, however it or its helpers have imported it."""
    helpers = [each for each in kernel.fn.__globals__.values() if isinstance(each, JITFunction)]
    own = [sys.modules.get(each.fn.__module__) for each in (kernel, *helpers)]
    with ExitStack() as undo:
        for module in {libdevice, cuda_libdevice, *own}:
            for name, value in list(vars(module).items()) if module else ():
                if inspect.isfunction(value) and value.__module__.endswith(".libdevice"):
                    _set(undo, module, **{name: partial(_call_libdevice, value.__name__)})
        yield


def _call_libdevice(name: str, *operands: Any) -> Any:
    plain = re.sub(r"^fast_(\w+)f$|_rn$", r"\1", name)
    if not (function := _NOT_AS_IN_TORCH.get(plain) or getattr(torch, plain, getattr(torch.special, plain, None))):
        raise NotImplementedError(f"libdevice.{name} needs a GPU")
    semantic = interpreter.interpreter_semantic
    result = function(*(torch.from_numpy(semantic.to_tensor(x).handle.data.copy()) for x in operands)).numpy()
    kind = getattr(tl, "int1" if result.dtype == bool else result.dtype.name)
    is_block = any(getattr(x, "shape", None) for x in operands)
    return tl.tensor(interpreter.TensorHandle(result, kind), tl.block_type(kind, result.shape) if is_block else kind)


def interpret_grid(kernel: Any, grid: tuple[int, ...], given: dict[str, Any], observer: Observer | None) -> None:
    builder, grid = interpreter.interpreter_builder, (*grid, 1, 1)[:3]
    with TRITON_LOCK, ExitStack() as undo, np.errstate(all="ignore"):
        undo.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))  # numpy's, at a NaN
        # Kernels see the language as `tl`, Triton's own library (tl.sum, tl.zeros) as `tl.core`.
        for function in (tl.zeros, kernel):
            undo.callback(interpreter._patch_lang(function.fn).restore)
        # Triton 3.6 cannot take a loop bound from a tensor under numpy 2.4.
        _set(undo, tl.tensor, __index__=lambda scalar: scalar.handle.data.item())
        _set(undo, JITFunction, __call__=lambda self, *args, **kwargs: _as_python(self.fn)(*args, **kwargs))
        _set(undo, JITFunction, __get__=lambda self, owner, _: self if owner is None else partial(self, owner))
        _set(undo, builder, options=replace(builder.options, sanitize_overflow=False))
        _remember_types(undo)
        _mend_narrow_floats(undo, builder)
        _mend_comparisons(undo, builder)
        _set(undo, builder, create_fma=_fused_multiply_add)
        if observer is not None:
            _observe(undo, builder, observer)

        constants = {parameter.name for parameter in kernel.params if parameter.is_constexpr}
        arguments = {k: v if k in constants else interpreter._implicit_cvt(v) for k, v in given.items()}
        builder.set_grid_dim(*grid)
        for program in product(*map(range, grid)):
            builder.set_grid_idx(*program)
            _as_python(kernel.fn)(**arguments)


@contextmanager
def absent_gpu(target: Target) -> Iterator[list[Any]]:
    """Let Triton compile and launch for `target`, all but the driver's call, whose latest arguments it yields."""
    absent = _absent_driver(target)
    with TRITON_LOCK, ExitStack() as undo:
        _set(undo, driver, _active=absent)
        _set(undo, CompiledKernel, _init_handles=lambda binary: setattr(binary, "_run", absent.launch))
        yield absent.latest


class _AbsentDriver:
    """As much of a driver as Triton asks for."""

    def __init__(self, target: Target) -> None:
        amd = target.name.startswith("gfx")
        arch = target.name if amd else int((target.arch or target.name).removeprefix("sm_"))
        self._target = GPUTarget("hip" if amd else "cuda", arch, target.warp_size)
        self.latest: list[Any] = []

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> object:
        return self  # Triton keeps one cache per device, and so one per target

    def get_current_stream(self, device: object) -> int:
        return 0

    def launch(self, *arguments: Any) -> None:
        self.latest[:] = arguments


_absent_driver, _numpy_dtype = cache(_AbsentDriver), cache(interpreter._get_np_dtype)


@cache
def _as_python(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.InterpretedFunction(function).rewrite()


def _set(undo: ExitStack, owner: object, **values: object) -> None:
    for name, value in values.items():
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)


_FIELDS: dict[Any, dict[str, Any]] = {}  # of a tensor by its type's name, and of a block's type by its arguments


def _remember_types(undo: ExitStack) -> None:
    """A third of the interpreter's time would go in working out the same few shapes and types again."""
    new_tensor, new_type = tl.tensor.__init__, tl.block_type.__init__

    def fill(instance: Any, key: Any, initialise: Any, *arguments: Any) -> None:
        if key not in _FIELDS:
            initialise(instance, *arguments)
            _FIELDS[key] = dict(vars(instance))
        vars(instance).update(_FIELDS[key])

    def tensor(self: Any, handle: Any, type: Any) -> None:
        fill(self, type.name, new_tensor, None, type)
        self.handle = handle

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        fill(self, (element_ty.name, *[getattr(size, "value", size) for size in shape]), new_type, element_ty, shape)

    _set(undo, tl.tensor, __init__=tensor)
    _set(undo, tl.block_type, __init__=block_type)
    _set(undo, interpreter, _get_np_dtype=lambda kind: _numpy_dtype(tl.uint64 if kind.scalar.is_ptr() else kind.scalar))


def _mend_narrow_floats(undo: ExitStack, builder: Any) -> None:
    """The interpreter holds bfloat16 and float8 as integers. It rounds both wrongly, and multiplies the former's bits.

    Its products of INT8 are also slow, and it sums those of float16 in float16 where a tensor core rounds far less.
    """
    cast = builder.cast_impl
    narrow = {tl.bfloat16: torch.bfloat16, tl.float16: torch.float16, tl.float8e4nv: torch.float8_e4m3fn}

    def widened(value: Any) -> Any:
        if (dtype := narrow.get(value.dtype.scalar)) is None:
            return value
        return interpreter.TensorHandle(torch.from_numpy(value.data.copy()).view(dtype).float().numpy(), tl.float32)

    def rounding_cast(value: Any, to: Any, rounding: object = None) -> Any:
        if to.scalar not in (tl.bfloat16, tl.float8e4nv):
            return cast(widened(value), to)
        wide = torch.from_numpy(widened(value).data.astype(np.float32))
        if to.scalar == tl.bfloat16:
            return interpreter.TensorHandle(wide.bfloat16().view(torch.uint16).numpy(), to.scalar)
        saturated = wide.clamp(-448, 448).to(torch.float8_e4m3fn)  # as a GPU's conversion is
        return interpreter.TensorHandle(saturated.view(torch.uint8).numpy(), to.scalar)

    def dot(a: Any, b: Any, total: Any, *options: Any) -> Any:
        exact = np.float32 if total.dtype.scalar.is_floating() else np.float64
        product = np.matmul(widened(a).data.astype(exact), widened(b).data.astype(exact))
        return interpreter.TensorHandle(product.astype(total.data.dtype) + total.data, total.dtype.scalar)

    _set(undo, builder, cast_impl=rounding_cast, create_fp_to_fp=rounding_cast, create_dot=dot)


def _mend_comparisons(undo: ExitStack, builder: Any) -> None:
    """A comparison keeps its operands' type, so a scalar one spreads into integers: no mask for Triton 3.9."""
    splat = builder.create_splat

    def boolean_splat(shape: Any, value: Any) -> Any:
        return splat(shape, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)

    _set(undo, builder, create_splat=boolean_splat)


def _fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    """The interpreter's own rounds the product, which a GPU does not."""
    return interpreter.TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _observe(undo: ExitStack, builder: Any, observer: Observer) -> None:
    load, store, atomic = builder.create_masked_load, builder.create_masked_store, builder.create_atomic_rmw

    def report(pointers: Any, mask: Any, is_store: bool | None) -> None:
        lanes = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        (x, y, z), (width, height, _) = builder.grid_idx, builder.grid_dim
        observer(x + width * (y + height * z), pointers.data[lanes].astype(np.int64), is_store)

    def observed_load(pointers: Any, mask: Any, other: Any, *rest: Any, **options: Any) -> Any:
        report(pointers, mask, is_store=False)
        if other is None:
            # A GPU leaves such lanes undefined, where the interpreter would give zeros. All ones is NaN or -1.
            element = pointers.get_element_ty()
            junk = np.empty(pointers.data.shape, interpreter._get_np_dtype(element))
            junk.reshape(-1).view(np.uint8).fill(255)
            other = interpreter.TensorHandle(junk, element)
        return load(pointers, mask, other, *rest, **options)

    def observed_store(pointers: Any, value: Any, mask: Any, *rest: Any, **options: Any) -> Any:
        report(pointers, mask, is_store=True)
        return store(pointers, value, mask, *rest, **options)

    def observed_atomic(operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        report(pointers, mask, is_store=None)
        return atomic(operation, pointers, value, mask, *rest)

    _set(undo, builder, create_masked_load=observed_load, create_masked_store=observed_store)
    _set(undo, builder, create_atomic_rmw=observed_atomic)
