"""The private names of torch that the package reads. A torch release that moves one breaks only this file."""

import traceback
from collections.abc import Callable
from functools import cache, wraps
from itertools import accumulate
from operator import itemgetter
from typing import Any, Self, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode  # noqa: F401

Function = TypeVar("Function", bound=Callable[..., Any])

dispatch_modes = torch._C._len_torch_dispatch_stack
outside_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
fp32_precision = torch._C._get_fp32_precision_getter  # `torch.backends.cuda.matmul.fp32_precision`, only quicker
is_jit_tracing = torch._C._is_tracing
stock_sdpa = torch._C._nn.scaled_dot_product_attention  # whatever a tool has put in `F`
# SDPA's fused CPU kernel, with the log-sum-exp that the public function drops.
cpu_flash_attention: Callable[..., tuple[Tensor, Tensor]] = torch._scaled_dot_product_flash_attention_for_cpu
# SDPA on cuDNN. To ask for it through `sdpa_kernel` would change the choice of every thread.
cudnn_attention: Callable[..., tuple[Tensor, ...]] = torch.ops.aten._scaled_dot_product_cudnn_attention.default
# With `use_gelu` on a GPU, cuBLAS's product with the tanh GELU in its epilogue. On a CPU it is the exact GELU.
addmm_activation: Callable[..., Tensor] = torch._addmm_activation
# Products of 8-bit matrices: of INT8 into int32, and of FP8 with a scale for each row and column.
int_mm: Callable[[Tensor, Tensor], Tensor] = torch._int_mm
scaled_mm: Callable[..., Tensor] = torch._scaled_mm
in_func_transform = torch._C._are_functorch_transforms_active
next_node_number = torch._C._autograd._get_sequence_nr  # that autograd will give, in this thread
# In place, with one launch for a whole list of tensors.
copy_each = torch._foreach_copy_
subtract_from_each = torch._foreach_sub_


def recomputed_node() -> tuple[int, int] | None:
    """While a backward pass runs a forward again: its id, and the number of the autograd node that asked.

    torch's checkpoint does that from its own module, and others from a Function's backward. Hooks do not.
    """
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__")
        if module == "torch.autograd.graph" and frame.f_code.co_name == "_engine_run_backward":
            break
        if module in ("torch.utils.checkpoint", "torch.autograd.function"):
            return torch._C._current_graph_task_id(), node._sequence_nr()
    return None


def cpu_peak_bytes(function: Callable[[], object]) -> int:
    """The most that a call has allocated at once. Only the profiler hears of a CPU's allocations."""
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        function()
    found = (event for event in cast(Any, profiler).kineto_results.events() if event.name() == "[memory]")
    events = sorted((event.start_ns(), event.nbytes()) for event in found)
    return max(accumulate((size for _, size in events), initial=0))


def after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def effect(schema: str, function: Callable[..., None], *tags: torch.Tag) -> Any:
    """An operator with no result, which the compiler keeps all the same, and which calls `function` when it runs."""
    name, _, signature = schema.partition("(")
    torch.library.define(f"kinetrope::{name}", f"({signature}", tags=tags)
    torch.library.impl(f"kinetrope::{name}", "default", function)
    torch.library.register_fake(f"kinetrope::{name}", lambda *arguments: None)
    return torch.fx.node.has_side_effect(getattr(torch.ops.kinetrope, name).default)


def has_tangent(tensors: tuple[Any, ...]) -> bool:
    return forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    )


def likeness(tensors: tuple[Tensor | None, ...]) -> Callable[[tuple[Any, ...]], bool]:
    """A test, in one call to C++, that other tensors have these ones' types, devices, dtypes, shapes and strides, and
    that torch would dispatch them alike. It ignores the places that are None here."""
    firsts = {id(x): place for place, x in reversed(list(enumerate(tensors))) if x is not None}
    repeats = [(place, firsts[id(x)]) for place, x in enumerate(tensors) if firsts.get(id(x), place) != place]
    places = list(firsts.values())  # the guards refuse a tensor that comes twice
    distinct: Any = itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))
    guards = torch._C._dynamo.guards.TensorGuards(
        *distinct(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
    )

    def are_alike(others: tuple[Any, ...]) -> bool:
        if repeats and any(others[place] is not others[first] for place, first in repeats):
            return False
        # The guards do not see the modes with which torch itself traces.
        return guards.check(*distinct(others)) and not dispatch_modes() and forward_ad._current_level < 0

    return are_alike


def untraced(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def eager_only(function: Function) -> Function:
    """After a graph break, torch.compile tries each function that is then called. This one it leaves alone, with all
    that it calls. Unlike `never_compiled`, it costs a call nothing."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


@untraced
def is_exporting() -> bool:
    """Before 2.14, torch.compile traces `torch.compiler.is_exporting()` as true."""
    return torch.compiler.is_exporting()


@untraced
def checkpoint_has_read(reading: bool = False) -> bool:
    """Whether a checkpointed block of the graph that torch.compile is tracing has called this with `reading`."""
    from torch._dynamo.symbolic_convert import tls

    translator: Any = getattr(tls, "current_tx", None)
    tracer = translator and translator.output.current_tracer
    while tracer and "checkpoint" not in str(tracer.source_target):
        tracer = tracer.parent
    if tracer and reading:
        translator.output.kinetrope_has_read = True
    return translator is not None and hasattr(translator.output, "kinetrope_has_read")


def constant(function: Function) -> Function:
    """Runs once for each set of arguments, and is never traced."""
    cached = cache(function)

    @wraps(function)  # torch.compile would trace through the cache itself
    def wrapper(*arguments: Any) -> Any:
        return cached(*arguments)

    return cast(Function, untraced(wrapper))


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it runs a hook, forward or backward, its own or one for all modules."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    every = torch.nn.modules.module
    if every._global_forward_hooks or every._global_forward_pre_hooks:
        return True
    return bool(every._global_backward_hooks or every._global_backward_pre_hooks)


def hook_once(x: Any, hook: Any) -> None:
    """`register_hook` of a `partial`, unless its function is there. Pickling drops hooks, and swapping mutes them."""
    if not any(getattr(other, "func", None) is hook.func for other in (x._backward_hooks or {}).values()):
        x.register_hook(hook)
    x._backward_hooks = x._backward_hooks


def function_modes() -> list[object]:
    """Those that see this thread's calls of torch's functions."""
    return [torch._C._get_function_stack_at(place) for place in range(torch._C._len_torch_function_stack())]


def count_forward_pre_hooks(module: torch.nn.Module) -> int:
    return len(module._forward_pre_hooks)


def child_slots(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    """`named_children` would leave out an empty slot, and the second name of a child that has two."""
    return module._modules


def write_count(tensor: Tensor) -> int | None:
    """The version counter, which a tensor made in inference mode lacks."""
    return None if tensor.is_inference() else tensor._version


# The method behind a module's `to`, `cuda` and `half`, for which torch has no hook.
CONVERT_METHOD = "_apply"
# The attributes of every module that say nothing of what it computes.
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"training", "_parameters", "_buffers"}
# Tells the compiler a fact about a size that it holds as an unknown.
assume = torch._check
# `torch.compiler.disable`, which would import the whole compiler before the first call.
never_compiled = torch._disable_dynamo


def uncompiled(model: object) -> object:
    """The module that `torch.compile` wrapped, or else `model` itself."""
    return getattr(model, "_orig_mod", model)


def all_reduce_sum(x: Tensor, mesh: Any) -> Tensor:
    """Out of place, so that it has a gradient and can be compiled."""
    from torch.distributed import _functional_collectives as collectives  # some builds of torch have none

    return collectives.all_reduce(x, "sum", mesh)


def all_to_all(x: Tensor, mesh: Any) -> Tensor:
    """Rank r gets `x[r]` from each rank. It has a gradient, and like `all_gather` can be compiled and captured."""
    from torch.distributed import _functional_collectives as collectives  # which registers that gradient

    ones, group = [1] * mesh.size(), mesh.get_group().group_name
    return collectives.wait_tensor(torch.ops._c10d_functional.all_to_all_single(x.contiguous(), ones, ones, group))


def all_gather(x: Tensor, mesh: Any) -> Tensor:
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_gather_into_tensor(x, mesh.size(), mesh.get_group().group_name))


def waited_for(x: Tensor) -> Tensor:
    """The plain tensor, if x is the promise that a collective returns."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return x.trigger_wait() if isinstance(x, AsyncCollectiveTensor) else x


class ChecksConversions(nn.Module):
    """A module that may refuse `to`, `half`, `cuda` and the like, even when they are called on its parent."""

    def _check_conversion(self, convert: Callable[[Tensor], Tensor]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._check_conversion(fn)
        return super()._apply(fn, recurse)


class KeepsPrecision(nn.Module):
    """A module whose tensors move with its parent, and may widen to float64, but which no cast narrows."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert(x: Tensor) -> Tensor:
            wanted = fn(x.new_empty(0)).dtype
            if wanted is x.dtype or (x.itemsize >= 4 and wanted.itemsize >= 4):
                return fn(x)
            if x.itemsize == 8:
                return convert(x.float())
            return fn(x.view(torch.int8 if x.itemsize == 1 else torch.int32)).view(x.dtype)  # no cast touches these

        return super()._apply(convert, recurse)


class FollowsCasts(nn.Module):
    """A module whose `dtype` follows `to`, `half` and the like, though it may have no tensor of that dtype."""

    dtype: torch.dtype

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(next(self.parameters()).new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)
