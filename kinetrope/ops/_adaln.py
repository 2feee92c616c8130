"""Adaptive layer norm and the gated residual, apart and fused."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import kernels
from kinetrope.ops._checks import (
    FLOATS,
    INDICES,
    WIDEST_ROW,
    check_choice,
    check_number,
    check_range,
    check_shape,
    check_tensor,
    is_readable,
    widened,
)
from kinetrope.ops._dispatch import Op, fresh_like, spread

NORMS = ("layer", "rms")


def adaln(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: str = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    index: Tensor | None = None,
) -> Tensor:
    """`(N(x) · weight + bias) · (1 + scale) + shift` in float32, rounded once. Whatever is None is left out.

    Args:
        x: `[B,S,C]` or `[T,C]`.
        scale, shift: `[C]`; `[B,C]`, per sample; or `[B,G,C]` or `[B,G,1,C]`, per frame, with token i using row
            `i // (S/G)`. B may be 1. For a `[T,C]` x: `[C]` or `[G,C]`. With `index`: tables `[R,C]`.
        norm: N is LayerNorm (`"layer"`) or RMSNorm (`"rms"`).
        weight, bias: `[C]`.
        index: `[S]`, `[B,S]` or `[T]`, the table row of each token.
    """
    check_choice("norm", norm, NORMS)
    return _ADALN((x, None, None, scale, shift, weight, bias, index), (norm, eps))[0]


def gated_residual(x: Tensor, branch: Tensor, gate: Tensor | None = None, *, index: Tensor | None = None) -> Tensor:
    """`x + gate · branch` in float32, rounded once.

    `branch` has x's shape, and may be 16-bit beside a float32 x. `gate` takes the forms of `adaln`'s `scale`.
    """
    _require_branch(branch)
    return _ADALN((x, branch, gate, None, None, None, None, index), (None, 0.0))[0]


def residual_adaln(
    x: Tensor,
    branch: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: str = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x_new = gated_residual(x, branch, gate)` and `adaln(x_new, scale, shift)`, in one launch.

    `x_new` is rounded to x's dtype before it is normalised, as it would be between the two calls.
    """
    _require_branch(branch)
    check_choice("norm", norm, NORMS)
    x_new, y = _ADALN((x, branch, gate, scale, shift, weight, bias, index), (norm, eps))
    return x_new, y


def _require_branch(branch: Tensor | None) -> None:
    if branch is None:
        raise TypeError("branch must be a tensor, got None")


def _twin(
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    index: Tensor | None,
    norm: str | None,
    eps: float,
) -> list[Tensor]:
    dtype = torch.promote_types(x.dtype, torch.float32)

    def rows(conditioning: Tensor, plus: int = 0) -> Tensor:
        """As [..., G, 1, C], to broadcast over `frames`."""
        values = conditioning.to(dtype) + plus if plus else conditioning.to(dtype)
        if index is not None:
            return F.embedding(index.clamp(0, len(values) - 1), values).unsqueeze(-2)
        if values.dim() == 1 or values.dim() < x.dim():
            values = values.unsqueeze(-2)
        return values if conditioning.dim() == 4 else values.unsqueeze(-2)

    def frames(values: Tensor, like: Tensor) -> Tensor:
        return values.unflatten(-2, (like.shape[-3], x.shape[-2] // max(like.shape[-3], 1)))

    outputs = []
    if branch is not None:
        if gate is None:
            x = (x + branch).to(x.dtype).contiguous()
        else:
            gate = rows(gate)
            x = torch.addcmul(frames(x, gate), frames(branch, gate), gate).flatten(-3, -2).to(x.dtype).contiguous()
        outputs.append(x)
    if norm is not None:
        y = _normalise(widened(x), norm, *(t if t is None else t.to(dtype) for t in (weight, bias)), eps=eps)
        # Without autograd the steps overwrite y: on a CPU, fresh memory costs more than the arithmetic.
        in_place = not torch.is_grad_enabled() or not any(t is not None and t.requires_grad for t in (y, scale, shift))
        if scale is not None:
            scale = rows(scale, plus=1)
            y = (Tensor.mul_ if in_place else Tensor.mul)(frames(y, scale), scale).flatten(-3, -2)
        if shift is not None:
            shift = rows(shift)
            y = (Tensor.add_ if in_place else Tensor.add)(frames(y, shift), shift).flatten(-3, -2)
        outputs.append(y.to(x.dtype).contiguous())
    return outputs


def _normalise(x: Tensor, norm: str, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float) -> Tensor:
    if norm == "layer":
        return F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    y = F.rms_norm(x, x.shape[-1:], weight, eps)
    return y if bias is None else y + bias


def _check(
    x: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    index: Tensor | None,
    norm: str | None,
    eps: float,
) -> None:
    check_tensor("x", x, FLOATS, "B,S,C", "T,C")
    if x.shape[-1] > WIDEST_ROW:
        raise ValueError(f"x must have at most {WIDEST_ROW} channels, got {x.shape[-1]}")
    check_number("eps", eps, least=0)
    if branch is not None:
        narrower = [] if x.dtype.itemsize == 2 else [torch.float32, torch.float16, torch.bfloat16]
        check_tensor("branch", branch, [x.dtype, *narrower], beside=("x", x))
        check_shape("branch", branch, x.shape, why="as x")
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is not None:
            check_tensor(name, vector, FLOATS, beside=("x", x))
            check_shape(name, vector, x.shape[-1:], why="x's width")

    given = [(name, table) for name, table in (("gate", gate), ("scale", scale), ("shift", shift)) if table is not None]
    if index is None:
        for name, table in given:
            _check_conditioning(name, table, x)
        return
    check_tensor("index", index, INDICES, beside=("x", x))
    shared = [x.shape[1:2], (1, x.shape[1])] if x.dim() == 3 else []
    check_shape("index", index, x.shape[:-1], *shared, why="one for each token")
    for name, table in given:
        check_tensor(name, table, FLOATS, "R,C", beside=("x", x))
        check_shape(name, table, (len(given[0][1]), x.shape[-1]), why="with index, the tables are alike, as wide as x")
        if len(table) == 0 and index.numel():
            raise ValueError(f"{name} must have a row for index to choose, got shape {list(table.shape)}")


def _check_conditioning(name: str, table: Tensor, x: Tensor) -> None:
    layouts = ("C", "B,C", "B,G,C", "B,G,1,C") if x.dim() == 3 else ("C", "G,C")
    check_tensor(name, table, FLOATS, *layouts, beside=("x", x))
    fits = table.shape[-1] == x.shape[-1] and (table.dim() < 4 or table.shape[2] == 1)
    if x.dim() == 3 and table.dim() > 1:
        fits = fits and (len(table) == 1 or len(table) == len(x))
    if table.dim() >= x.dim():
        frames = table.shape[x.dim() - 2]
        fits = fits and (x.shape[-2] % frames == 0 if frames else x.shape[-2] == 0)
    if not fits:
        rule = f"B = 1 or {len(x)}, " if x.dim() == 3 else ""
        raise ValueError(
            f"{name} must have shape {' or '.join(f'[{layout}]' for layout in layouts)} with {rule}"
            f"G dividing {x.shape[-2]} and C = {x.shape[-1]}, got {list(table.shape)}"
        )


def _check_index(*arguments: Any) -> None:
    index = arguments[7]
    if index is not None and is_readable(index):
        for table in arguments[2:5]:
            if table is not None:
                return check_range("index", index, 0, len(table))


_CONDITIONING = "Tensor? gate, Tensor? scale, Tensor? shift, Tensor? weight, Tensor? bias, Tensor? index"
_ADALN = Op(
    "adaln",
    f"Tensor x, Tensor? branch, {_CONDITIONING}",
    "str? norm, float eps",
    planner=lambda: kernels.adaln.plan_adaln,
    fake=lambda x, branch, *rest: fresh_like(None if branch is None else x, None if rest[-2] is None else x),
    twin=_twin,
    check=_check,
    check_values=_check_index,
)
_ADALN_BACKWARD = Op(
    "adaln_backward",
    f"Tensor x, Tensor? x_grad, Tensor? y_grad, Tensor? branch, {_CONDITIONING}",
    "str? norm, float eps, bool conditioning_grads",
    planner=lambda: kernels.adaln_backward.plan_adaln_backward,
    fake=lambda x, x_grad, y_grad, branch, *rest: fresh_like(x, branch, *(rest[:5] if rest[-1] else ())),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, branch, *conditioning, norm, eps = inputs
    ctx.options = (norm, eps)
    ctx.save_for_backward(None if norm is None else x if branch is None else output[0], branch, *conditioning)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    normalised, branch, *conditioning, index = ctx.saved_tensors
    x_grad, y_grad = spread(grads, (branch, normalised))
    wanted = any(ctx.needs_input_grad[2:7])
    if all(table is None for table in conditioning[:3]):
        index = None  # it has nothing to choose from
    tensors = (x_grad if normalised is None else normalised, x_grad, y_grad, branch, *conditioning, index)
    values = _ADALN_BACKWARD.kernel(tensors, (*ctx.options, wanted))
    return *spread(values, (grads[0], branch, *(conditioning if wanted else [None] * 5))), None, None, None


_ADALN.operator.register_autograd(_backward, setup_context=_save)
