"""One route from a public function to its twin, its kernel, or the operator that torch knows it by."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kinetrope.kernels.launch import Plan, active
from kinetrope.ops._backend import TRITON_INSTALLED, uses_kernels

_MOST_REMEMBERED = 4096
_checked: dict[Hashable, bool] = {}

Tensors = tuple[Any, ...]  # tensors or None, once checked
Options = tuple[Any, ...]
Made = TypeVar("Made")


class Op:
    """An op whose arguments are tensors and then options, and whose result is a list of tensors.

    `check`, `twin`, `fake` and the planner all take those same arguments. `planner` returns the planner, so that
    Triton is imported only when a kernel is first needed. `check_values` sees them too, on every call.
    """

    def __init__(
        self,
        name: str,
        tensors: str,
        options: str,
        *,
        planner: Callable[[], Callable[..., Plan]],
        fake: Callable[..., list[Tensor] | None],
        twin: Callable[..., list[Tensor]] | None = None,
        check: Callable[..., None] = lambda *arguments: None,
        check_values: Callable[..., None] | None = None,
        mutates: Sequence[str] = (),
        any_layout: bool = False,
    ) -> None:
        self._planner, self._twin, self._check, self._check_values = planner, twin, check, check_values
        self._any_layout = any_layout
        count = tensors.count(",") + 1

        def implementation(*arguments: Any) -> list[Tensor] | None:
            outputs = self._launch(arguments[:count], arguments[count:])
            return None if mutates else outputs

        schema = f"({tensors}, {options}) -> {'()' if mutates else 'Tensor[]'}"
        self.operator = torch.library.custom_op(
            f"kinetrope::{name}", implementation, mutates_args=mutates, schema=schema
        )
        self.operator.register_fake(fake)

    def __call__(self, tensors: Tensors, options: Options) -> list[Tensor]:
        if self._twin is None or uses_kernels(tensors[0]):
            return self.kernel(tensors, options)
        return self.twin(tensors, options)

    def twin(self, tensors: Tensors, options: Options) -> list[Tensor]:
        assert self._twin is not None
        if torch.compiler.is_compiling() or type(tensors[0]) is not Tensor:
            self._check_all(tensors, options)  # symbolic sizes make no key
        else:
            self._remembered(_checked, lambda *_: True, tensors, options)
        with without_autocast(tensors[0]):
            return self._twin(*tensors, *options)

    def kernel(self, tensors: Tensors, options: Options) -> list[Tensor]:
        # The dispatcher takes longer than a small kernel, so it is entered only when torch must see the call.
        if torch.compiler.is_compiling() or _is_watched(tensors):
            self._check_all(tensors, options)
            return self.operator(*tensors, *options)
        return self._launch(tensors, options)

    def _check_all(self, tensors: Tensors, options: Options) -> None:
        self._check(*tensors, *options)
        if self._check_values is not None:
            self._check_values(*tensors, *options)

    def _launch(self, tensors: Tensors, options: Options) -> list[Tensor]:
        return self._remembered(active.scope.plans, self._plan, tensors, options)(*tensors)

    def _remembered(
        self, known: dict[Hashable, Made], make: Callable[[Tensors, Options], Made], tensors: Tensors, options: Options
    ) -> Made:
        """Check a call, and `make` something for it, once for each combination of layouts and options."""
        try:
            layouts = [t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors]
            key = (self, options, *map(type, options), *layouts)  # 2.0 == 2 and True == 1, but only one would pass
            made = known.get(key)
        except (AttributeError, TypeError):
            self._check(*tensors, *options)
            raise
        if made is None:
            self._check(*tensors, *options)
            if len(known) >= _MOST_REMEMBERED:
                known.clear()
            made = known[key] = make(tensors, options)
        if self._check_values is not None and tensors[0].is_cpu:
            self._check_values(*tensors, *options)
        return made

    def _plan(self, tensors: Tensors, options: Options) -> Plan:
        if not TRITON_INSTALLED:
            raise ImportError("the triton backend needs Triton 3.6 or later, which runs on Linux: pip install triton")
        if tensors[0].dtype is torch.float64:
            raise TypeError("the triton backend takes float32, float16 and bfloat16, got float64: use backend('torch')")
        if self._any_layout or not any(map(_has_gaps, tensors)):
            return self._planner()(*tensors, *options)
        return lambda *given: self._launch(tuple(t.contiguous() if _has_gaps(t) else t for t in given), options)


def _has_gaps(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.numel() > 0 and tensor.shape[-1] > 1 and tensor.stride(-1) != 1


def _is_watched(tensors: Tensors) -> bool:
    """Whether autograd, a tracer or a tensor subclass needs to see this call."""
    if forward_ad._current_level >= 0:
        if any(isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
            raise NotImplementedError("the kernels have no forward-mode derivative: use backend('torch')")
    if type(tensors[0]) is not Tensor or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and getattr(tensor, "requires_grad", False):
                return True
    return False


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """For the twins, since the kernels know nothing of autocast."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def fresh_like(*tensors: Tensor | None) -> list[Tensor]:
    """A contiguous tensor like each one given: what most kernels return."""
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def spread(values: Sequence[Tensor], places: Sequence[object]) -> list[Tensor | None]:
    """`values` in order, with None wherever `places` has it. Operators cannot return None."""
    remaining = iter(values)
    return [None if place is None else next(remaining) for place in places]


def uses_tf32(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype is torch.float32 and _tf32_is_on()


def _tf32_is_on() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


# torch.compile guards on this setting but cannot trace it, and `allow_tf32` raises once `fp32_precision` has been set.
# The mark is that of `torch.compiler.assume_constant_result`, which would import the whole compiler.
_tf32_is_on._dynamo_marked_constant = True  # type: ignore[attr-defined]


def differentiate_by_recomputing(op: Op, twin: Callable[..., list[Tensor]], tensors: int, floats: int = 3) -> None:
    """Give `op` its twin's gradient for the first `floats` of its `tensors` tensors."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        ctx.save_for_backward(*inputs[:tensors])
        ctx.options = inputs[tensors:]

    def backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        saved, second_order = ctx.saved_tensors, torch.is_grad_enabled()
        with torch.enable_grad(), without_autocast(saved[0]):
            # Views, so that one tensor passed as both k and v is told apart.
            leaves = [
                x.view_as(x) if second_order and x.requires_grad else x.detach().requires_grad_()
                for x in saved[:floats]
            ]
            found = torch.autograd.grad(
                twin(*leaves, *saved[floats:], *ctx.options), leaves, grads, create_graph=second_order
            )
        return *found, *[None] * (tensors - floats + len(ctx.options))

    op.operator.register_autograd(backward, setup_context=save)
