"""Rows in 8 bits: making them, multiplying them, and what the other ops that make or take them share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope._checks import FLOATS, WIDEST_ROW, check_choice, check_optional, check_shape, check_tensor, check_type
from kinetrope._tensors import is_readable, realigned
from kinetrope.kernels.quantize.call import EIGHT_BITS, LEAST_DIVISOR, QuantizeCall, QuantizedLinearCall, bits_of
from kinetrope.runtime.dispatch import Op, fresh_like, public
from kinetrope.runtime.routes import Request, cpu_route, library_route, own_routes, triton_route, twin_route

RESULTS = (torch.float32, torch.float16, torch.bfloat16)  # of a product in 8 bits
_FEW_ROWS = 128  # as in decoding, where the host may set the pace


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


@public
def quantized_linear(
    x: Quantized, weight: Quantized, bias: Tensor | None = None, *, dtype: torch.dtype | None = None
) -> Tensor:
    """`x · weightᵀ + bias`, summed in int32 or float32 and rounded once. It is for inference.

    Args:
        x: `[...,K]`.
        weight: `[N,K]`, in the same 8 bits as x.
        bias: `[N]`.
        dtype: of the result. By default the bias's, or else bfloat16 on a GPU and float32 elsewhere.
    """
    check_type("x", x, Quantized)
    check_type("weight", weight, Quantized)
    if dtype is None:
        dtype = bias.dtype if isinstance(bias, Tensor) and bias.dtype in RESULTS else default_result(x.values)
    values, scales = x
    if not isinstance(values, Tensor) or values.dim() in (0, 2):
        return _LINEAR(QuantizedLinearCall(values, scales, *weight, bias, dtype))[0]
    check_scales("x", values, scales)
    y = _LINEAR(QuantizedLinearCall(values[None].flatten(0, -2), scales.reshape(-1, 1), *weight, bias, dtype))[0]
    return y.view(*values.shape[:-1], y.shape[1])


def _scaled(total: Tensor, call: QuantizedLinearCall) -> list[Tensor]:
    y = total * call.x_scales * call.weight_scales.T
    return [(y if call.bias is None else y + call.bias.float()).to(call.dtype)]


def _linear_twin(call: QuantizedLinearCall) -> list[Tensor]:
    return _scaled(F.linear(call.x.float(), call.weight.float()), call)


def _beyond_torch(call: QuantizedLinearCall, dtype: torch.dtype) -> str | None:
    if call.x.dtype is not dtype:
        return "it takes the other 8 bits"
    if call.x.numel() == 0 or not (call.x.is_contiguous() and call.weight.is_contiguous()):
        return "it takes contiguous matrices that are not empty"
    if call.x.is_cuda and (torch.version.hip or any(size % 16 for size in call.weight.shape)):
        return "it needs an NVIDIA GPU, and a weight whose sizes are multiples of 16"
    return None


def _beyond_int_mm(call: QuantizedLinearCall) -> str | None:
    x = call.x
    if why := _beyond_torch(call, torch.int8):
        return why
    if not 1 < x.shape[1] <= 2**16:  # on a CPU, one channel gives garbage
        return "it takes from 2 to 65,536 channels"
    if x.is_cuda:
        return None if x.shape[0] > 16 else "it takes more than 16 rows"
    return None if is_readable(x) else "on a CPU it takes only eager calls"


def _slow_int_mm(call: QuantizedLinearCall) -> str | None:
    if call.x.is_cuda:
        return "its int32 result takes another pass through memory"
    return None if call.x.is_cpu and _cpu_multiplies_bytes() else "this CPU has no AVX-512 VNNI"


def _beyond_scaled_mm(call: QuantizedLinearCall) -> str | None:
    if why := _beyond_torch(call, torch.float8_e4m3fn):
        return why
    if not call.x.is_cuda or torch.cuda.get_device_capability(call.x.device) < (8, 9):
        return "it needs a GPU of sm_89 or later"
    in_bfloat16 = call.dtype is torch.bfloat16 and (call.bias is None or call.bias.dtype is torch.bfloat16)
    return None if in_bfloat16 else "it gives only bfloat16"


def _slow_scaled_mm(call: QuantizedLinearCall) -> str | None:
    is_geforce_blackwell = call.x.is_cuda and torch.cuda.get_device_capability(call.x.device) >= (11, 0)
    return "on sm_120 it runs at half rate" if is_geforce_blackwell else None


@_torch.untraced
def _cpu_multiplies_bytes() -> bool:
    """Without these instructions torch falls back on a plain loop."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni")) and torch.backends.mkldnn.is_available()


def _int_mm(call: QuantizedLinearCall) -> list[Tensor]:
    x, weight = (realigned(call.x), realigned(call.weight)) if call.x.is_cuda else (call.x, call.weight)
    return _scaled(_torch.int_mm(x, weight.T), call)


def _scaled_mm(call: QuantizedLinearCall) -> list[Tensor]:
    x_scales, weight_scales = (realigned(scales.contiguous()) for scales in (call.x_scales, call.weight_scales))
    bias = None if call.bias is None else realigned(call.bias.contiguous())
    x, weight = realigned(call.x), realigned(call.weight)
    return [_torch.scaled_mm(x, weight.T, x_scales, weight_scales.view(1, -1), bias, out_dtype=call.dtype)]


def _check_linear(call: QuantizedLinearCall) -> None:
    x, weight = call.x, call.weight
    check_tensor("x.values", x, list(EIGHT_BITS), "T,K")
    check_scales("x", x, call.x_scales)
    check_weight("weight", weight, call.weight_scales, x, "N,K")
    check_shape("weight", weight, (weight.shape[0], x.shape[1]), why="x's width")
    check_optional("bias", call.bias, FLOATS, weight.shape[:1], why="one for each output", beside=("x", x))
    check_choice("dtype", call.dtype, RESULTS)


def _ranking_key(request: Request, processors: int) -> str:
    return f"quantized-linear/{bits_of(request.x.dtype)}/{'few' if request.x.shape[0] <= _FEW_ROWS else 'many'}"


_LINEAR = Op(
    "quantized_linear",
    QuantizedLinearCall,
    [
        library_route("scaled-mm", "torch's FP8 product", _scaled_mm, _beyond_scaled_mm, _slow_scaled_mm),
        library_route("int-mm", "torch's INT8 product", _int_mm, _beyond_int_mm, _slow_int_mm),
        *own_routes(_linear_twin, "linear:plan_quantized_linear"),
    ],
    ranking_key=_ranking_key,
    fake=lambda call: [call.x.new_empty(call.x.shape[0], call.weight.shape[0], dtype=call.dtype)],
    check=_check_linear,
    is_8bit=lambda call: True,
)
