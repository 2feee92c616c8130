"""Rows in 8 bits: making them, and what the ops that make or take them share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinetrope._checks import FLOATS, WIDEST_ROW, check_choice, check_shape, check_tensor, check_type
from kinetrope.kernels.quantize.call import EIGHT_BITS, LEAST_DIVISOR, QuantizeCall
from kinetrope.runtime import Op, cpu_route, fresh_like, triton_route, twin_route
from kinetrope.runtime.public import public

RESULTS = (torch.float32, torch.float16, torch.bfloat16)  # of a product in 8 bits


class Quantized(NamedTuple):
    """Rows that stand for `values · scales`: INT8 or FP8 `values` `[...,C]`, and float32 `scales` `[...,1]`."""

    values: Tensor
    scales: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.values.to(torch.promote_types(dtype, torch.float32)) * self.scales).to(dtype)


@public
def quantize(x: Tensor, dtype: torch.dtype) -> Quantized:
    """x `[...,C]` in `torch.int8` or `torch.float8_e4m3fn`, for inference.

    A row's scale is its largest magnitude over 127 or 448, and values round to nearest. A row with a NaN or an infinity
    gets one for its scale, which spoils all that is computed from it.
    """
    check_type("x", x, Tensor, "be a tensor")
    if x.dim() == 0:
        raise ValueError("x must have shape [...,C], got []")
    if x.dim() in (2, 3):
        return Quantized(*_QUANTIZE(QuantizeCall(x, dtype)))
    values, scales = _QUANTIZE(QuantizeCall(x[None].flatten(0, -2), dtype))
    return Quantized(values.view(x.shape), scales.view(*x.shape[:-1], 1))


def quantized_rows(y: Tensor, dtype: torch.dtype) -> Quantized:
    """In plain PyTorch."""
    y = y.float()
    largest = y.abs().amax(-1, keepdim=True)
    scales = largest / torch.full_like(largest, EIGHT_BITS[dtype])  # a GPU would multiply by a number's inverse
    values = y / scales.clamp(min=LEAST_DIVISOR)
    return Quantized((values.round() if dtype is torch.int8 else values).to(dtype).contiguous(), scales.contiguous())


def finished(y: Tensor, like: Tensor, dtype: torch.dtype | None) -> list[Tensor]:
    """A twin's float32 y, as its op returns it."""
    return [y.to(like.dtype).contiguous()] if dtype is None else list(quantized_rows(y, dtype))


def fake_result(like: Tensor, dtype: torch.dtype | None) -> list[Tensor]:
    if dtype is None:
        return fresh_like(like)
    return [like.new_empty(like.shape, dtype=dtype), like.new_empty(*like.shape[:-1], 1, dtype=torch.float32)]


def last_result(outputs: list[Tensor], dtype: torch.dtype | None) -> Any:
    return outputs[-1] if dtype is None else Quantized(*outputs[-2:])


def check_rows(call: Any, widest: int | None = WIDEST_ROW) -> None:
    """The x and the `quantize` of an op that takes whole rows."""
    x = call.x
    check_tensor("x", x, FLOATS, "B,S,C", "T,C")
    if widest is not None and x.shape[-1] > widest:
        raise ValueError(f"x must have at most {widest} channels, got {x.shape[-1]}")
    check_choice("quantize", call.quantize, [None, *EIGHT_BITS])
    if call.quantize is not None and x.shape[-1] == 0:
        raise ValueError(f"x must have a channel to quantize, got shape {list(x.shape)}")


def is_quantizing(call: Any) -> bool:
    return call.quantize is not None


def parts_of(x: Any) -> tuple[Any, Any]:
    """The values and scales of a `Quantized`, or else x and None."""
    return (x.values, x.scales) if isinstance(x, Quantized) else (x, None)


def check_scales(name: str, values: Tensor, scales: Tensor) -> None:
    check_tensor(f"{name}.scales", scales, [torch.float32], beside=(f"{name}.values", values))
    check_shape(f"{name}.scales", scales, (*values.shape[:-1], 1), why="one for each row")


def check_weight(name: str, values: Tensor, scales: Tensor | None, x: Tensor, *layouts: str) -> None:
    """A weight has x's dtype, or beside a float x any 8 bits."""
    eight_bits = scales is not None and x.dtype not in EIGHT_BITS
    check_tensor(name, values, list(EIGHT_BITS) if eight_bits else [x.dtype], *layouts, beside=("x", x))
    if scales is not None:
        check_scales(name, values, scales)
    elif x.dtype in EIGHT_BITS:
        raise TypeError(f"{name} must be a Quantized, as x is, got a tensor")
    if values.numel() == 0:
        raise ValueError(f"{name} must have no empty axis, got shape {list(values.shape)}")


def default_result(x: Any) -> torch.dtype:
    return torch.bfloat16 if isinstance(x, Tensor) and x.is_cuda else torch.float32


def _check(call: QuantizeCall) -> None:
    check_choice("dtype", call.quantize, list(EIGHT_BITS))
    check_rows(call, widest=None)


def _twin(call: QuantizeCall) -> list[Tensor]:
    return list(quantized_rows(call.x, call.quantize))


def _too_wide(call: QuantizeCall) -> str | None:
    return "registers hold no such row" if call.x.shape[-1] > WIDEST_ROW else None


_QUANTIZE = Op(
    "quantize",
    QuantizeCall,
    [triton_route("forward:plan_quantize", _too_wide), cpu_route("cpu:plan_quantize"), twin_route(_twin)],
    fake=lambda call: fake_result(call.x, call.quantize),
    check=_check,
    is_8bit=is_quantizing,
)
