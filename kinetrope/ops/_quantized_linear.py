"""A linear layer whose input and weight are both in 8 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch, kernels
from kinetrope._checks import FLOATS, check_choice, check_shape, check_tensor, check_type, is_readable
from kinetrope.kernels.runtime.calls import EIGHT_BITS, QuantizedLinearCall
from kinetrope.ops._dispatch import Op
from kinetrope.ops._intercept import public
from kinetrope.ops._quantize import RESULTS, Quantized, check_scales, check_weight, default_result
from kinetrope.ops._routes import Routes, Vendor
from kinetrope.ops._sdpa import aligned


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


def _twin(call: QuantizedLinearCall) -> list[Tensor]:
    return _scaled(F.linear(call.x.float(), call.weight.float()), call)


def _torch_serves(call: QuantizedLinearCall) -> bool:
    x, weight = call.x, call.weight
    if not (x.numel() and x.is_contiguous() and weight.is_contiguous()):
        return False
    if x.dtype is torch.int8:  # on a GPU the int32 would take a pass through memory
        return is_readable(x) and x.shape[1] <= 2**16 and _cpu_multiplies_bytes()
    if not x.is_cuda or torch.version.hip or any(size % 16 for size in weight.shape):
        return False
    in_bfloat16 = call.dtype is torch.bfloat16 and (call.bias is None or call.bias.dtype is torch.bfloat16)
    # On sm_120 its product runs at half rate.
    return in_bfloat16 and (8, 9) <= torch.cuda.get_device_capability(x.device) < (11, 0)


def _cpu_multiplies_bytes() -> bool:
    """Without these instructions torch falls back on a plain loop."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni")) and torch.backends.mkldnn.is_available()


def _torchs_product(call: QuantizedLinearCall) -> list[Tensor]:
    if call.x.dtype is torch.int8:
        return _scaled(_torch.int_mm(call.x, call.weight.T), call)
    x_scales, weight_scales = (aligned(scales.contiguous()) for scales in (call.x_scales, call.weight_scales))
    bias = None if call.bias is None else aligned(call.bias.contiguous())
    x, weight = aligned(call.x), aligned(call.weight)
    return [_torch.scaled_mm(x, weight.T, x_scales, weight_scales.view(1, -1), bias, out_dtype=call.dtype)]


def _check(call: QuantizedLinearCall) -> None:
    x, weight = call.x, call.weight
    check_tensor("x.values", x, list(EIGHT_BITS), "T,K")
    check_scales("x", x, call.x_scales)
    check_weight("weight", weight, call.weight_scales, x, "N,K")
    check_shape("weight", weight, (weight.shape[0], x.shape[1]), why="x's width")
    if weight.numel() == 0:
        raise ValueError(f"weight must have no empty axis, got shape {list(weight.shape)}")
    if call.bias is not None:
        check_tensor("bias", call.bias, FLOATS, beside=("x", x))
        check_shape("bias", call.bias, weight.shape[:1], why="one for each output")
    check_choice("dtype", call.dtype, RESULTS)


_LINEAR = Op(
    "quantized_linear",
    QuantizedLinearCall,
    Routes(
        _twin,
        lambda: kernels.quantized_linear.plan_quantized_linear,
        vendor=Vendor("torch's 8-bit product", _torch_serves, _torchs_product),
    ),
    fake=lambda call: [call.x.new_empty(call.x.shape[0], call.weight.shape[0], dtype=call.dtype)],
    check=_check,
    is_8bit=lambda call: True,
)
