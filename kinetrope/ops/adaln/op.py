"""Adaptive layer norm and the gated residual, apart and fused."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope import _checks
from kinetrope._checks import FLOATS, INDICES, WIDEST_ROW, check_choice, check_int, check_number, check_tensor
from kinetrope._tensors import is_readable, may_overwrite, widened
from kinetrope.kernels.adaln.call import AdaLNBackwardCall, AdaLNCall
from kinetrope.ops.quantize.op import check_rows, fake_result, finished, is_quantizing, last_result
from kinetrope.runtime import TRITON, Gradients, Op, fresh_like, named, own_routes, public, triton_route

NORMS = ("layer", "rms")


@public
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
    quantize: torch.dtype | None = None,
) -> Any:
    """`(N(x) · weight + bias) · (1 + scale) + shift` in float32, rounded once. Whatever is None is left out.

    Args:
        x: `[B,S,C]` or `[T,C]`.
        scale, shift: `[C]`; `[B,C]`, per sample; or `[B,G,C]` or `[B,G,1,C]`, per frame, with token i using row
            `i // (S/G)`. B may be 1. For a `[T,C]` x: `[C]` or `[G,C]`. With `index`: tables `[R,C]`.
        norm: N is LayerNorm (`"layer"`) or RMSNorm (`"rms"`).
        weight, bias: `[C]`.
        index: `[S]`, `[B,S]` or `[T]`, the table row of each token.
        quantize: `torch.int8` or `torch.float8_e4m3fn`, to get a `Quantized`, made from the float32 result.
    """
    check_choice("norm", norm, NORMS)
    outputs = _ADALN(AdaLNCall(x, None, None, scale, shift, weight, bias, index, norm, eps, quantize))
    return last_result(outputs, quantize)


@public
def gated_residual(x: Tensor, branch: Tensor, gate: Tensor | None = None, *, index: Tensor | None = None) -> Tensor:
    """`x + gate · branch` in float32, rounded once.

    `branch` has x's shape, and may be 16-bit beside a float32 x. `gate` takes the forms of `adaln`'s `scale`.
    """
    _checks.check_type("branch", branch, Tensor, "be a tensor")
    return _ADALN(AdaLNCall(x, branch, gate, index=index))[0]


@public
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
    quantize: torch.dtype | None = None,
) -> tuple[Tensor, Any]:
    """`x_new = gated_residual(x, branch, gate)` and `adaln(x_new, scale, shift)`, in one launch.

    `x_new` is rounded to x's dtype before it is normalised, as it would be between the two calls.
    """
    _checks.check_type("branch", branch, Tensor, "be a tensor")
    check_choice("norm", norm, NORMS)
    outputs = _ADALN(AdaLNCall(x, branch, gate, scale, shift, weight, bias, index, norm, eps, quantize))
    return outputs[0], last_result(outputs, quantize)


class AdaLN(nn.Module):
    """`adaln`. With `affine` it has `nn.LayerNorm`'s or `nn.RMSNorm`'s parameters, and loads their state dicts.

    `bias` defaults to what those have: one for `"layer"`, none for `"rms"`.
    """

    def __init__(
        self,
        width: int,
        *,
        norm: str = "layer",
        affine: bool = False,
        bias: bool | None = None,
        eps: float = 1e-6,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_int("width", width, least=1, most=WIDEST_ROW)
        check_choice("norm", norm, NORMS)
        check_number("eps", eps, least=0)
        self.width, self.norm, self.eps = width, norm, eps
        biased = affine and norm == "layer" if bias is None else bias
        self.weight = nn.Parameter(torch.ones(width, device=device, dtype=dtype)) if affine else None
        self.bias = nn.Parameter(torch.zeros(width, device=device, dtype=dtype)) if biased else None

    def forward(
        self, x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, *, index: Tensor | None = None
    ) -> Tensor:
        check_tensor("x", x, FLOATS)
        if x.shape[-1:] != (self.width,):
            raise ValueError(f"x must have shape [...,{self.width}], got {list(x.shape)}")
        if x.dim() not in (2, 3) and scale is None and shift is None and index is None:
            return self.forward(x.reshape(-1, self.width)).view(x.shape)  # a plain norm takes any rank, as torch's does
        return adaln(x, scale, shift, norm=self.norm, weight=self.weight, bias=self.bias, eps=self.eps, index=index)

    def extra_repr(self) -> str:
        return f"{self.width}, norm={self.norm!r}, affine={self.weight is not None}, eps={self.eps}"


def _twin(call: AdaLNCall) -> list[Tensor]:
    x, branch, index, (gate, scale, shift) = call.x, call.branch, call.index, call.tables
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
    if call.norm is not None:
        weight, bias = (t if t is None else t.to(dtype) for t in (call.weight, call.bias))
        if call.norm == "layer":
            y = F.layer_norm(widened(x), x.shape[-1:], weight, bias, call.eps)
        else:
            y = F.rms_norm(widened(x), x.shape[-1:], weight, call.eps)
            y = y if bias is None else y + bias
        in_place = may_overwrite(y, scale, shift)
        if scale is not None:
            scale = rows(scale, plus=1)
            y = (Tensor.mul_ if in_place else Tensor.mul)(frames(y, scale), scale).flatten(-3, -2)
        if shift is not None:
            shift = rows(shift)
            y = (Tensor.add_ if in_place else Tensor.add)(frames(y, shift), shift).flatten(-3, -2)
        outputs += finished(y, x, call.quantize)
    return outputs


def _check(call: AdaLNCall) -> None:
    x, branch, index = call.x, call.branch, call.index
    check_rows(call)
    check_number("eps", call.eps, least=0)
    narrower = [] if x.dtype.itemsize == 2 else [torch.float32, torch.float16, torch.bfloat16]
    _checks.check_optional("branch", branch, [x.dtype, *narrower], x.shape, why="as x", beside=("x", x))
    _checks.check_optional("weight", call.weight, FLOATS, x.shape[-1:], why="x's width", beside=("x", x))
    _checks.check_optional("bias", call.bias, FLOATS, x.shape[-1:], why="x's width", beside=("x", x))

    tables = zip(("gate", "scale", "shift"), call.tables, strict=True)
    given = [(name, table) for name, table in tables if table is not None]
    if index is None:
        for name, table in given:
            _check_conditioning(name, table, x)
        return
    shared = [x.shape[1:2], (1, x.shape[1])] if x.dim() == 3 else []
    check_tensor("index", index, INDICES, x.shape[:-1], *shared, why="one for each token", beside=("x", x))
    for name, table in given:
        check_tensor(name, table, FLOATS, "R,C", beside=("x", x))
        shape = len(given[0][1]), x.shape[-1]
        _checks.check_shape(name, table, shape, why="with index, the tables are alike, as wide as x")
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


def _check_index(call: AdaLNCall) -> None:
    if call.index is not None and is_readable(call.index) and any(table is not None for table in call.tables):
        _checks.check_range("index", call.index, 0, call.table_rows)


def _fake(call: AdaLNCall) -> list[Tensor]:
    y = [] if call.norm is None else fake_result(call.x, call.quantize)
    return fresh_like(None if call.branch is None else call.x) + y


def _conditioning(call: AdaLNCall) -> dict[str, Tensor | None]:
    return {name: getattr(call, name) for name in ("gate", "scale", "shift", "weight", "bias")}


def _keep(call: AdaLNCall, outputs: list[Tensor]) -> tuple[AdaLNCall, list[Tensor]]:
    normalised: Any = None if call.norm is None else call.x if call.branch is None else outputs[0]
    return replace(call, x=normalised), []


def _backward(call: AdaLNCall, outputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: set[str]) -> Gradients:
    conditioning = _conditioning(call) if wanted - {"x", "branch"} else {}
    came = named(grads, x_grad=call.branch, y_grad=call.norm)
    backward = AdaLNBackwardCall(**vars(call), **came, conditioning_grads=bool(conditioning))
    if call.norm is None:
        backward.x = grads[0]
    if all(table is None for table in call.tables):
        backward.index = None  # it has nothing to choose from
    return named(_ADALN_BACKWARD(backward, TRITON), x=backward.x, branch=call.branch, **conditioning)


_ADALN = Op(
    "adaln",
    AdaLNCall,
    own_routes(_twin, "forward:plan_adaln", "cpu:plan_adaln"),
    fake=_fake,
    is_8bit=is_quantizing,
    check=_check,
    check_values=_check_index,
    keep=_keep,
    backward=_backward,
)
_ADALN_BACKWARD = Op(
    "adaln_backward",
    AdaLNBackwardCall,
    [triton_route("backward:plan_adaln_backward")],
    fake=lambda call: fresh_like(
        call.x, call.branch, *(_conditioning(call).values() if call.conditioning_grads else ())
    ),
)
