"""An MLP's activation: ReLU, or x / (1 + 2^p(x))."""

from typing import Any

import torch

from kinetrope.kernels.activation.call import EXPONENTS, ActivationCall
from kinetrope.kernels.quantize.cpu import then_quantizing
from kinetrope.runtime import Plan, named_strides
from kinetrope.runtime.cpu.launch import fresh, plan_rows
from kinetrope.runtime.cpu.vectors import LANES, exp2, fma, larger, load, smaller, store


def activation_rows(first: int, end: int, call: Any) -> None:
    width = call.width
    for row in range(first, end):
        sample, token = row // call.length, row % call.length
        x_row = sample * call.x_strides[0] + token * call.x_strides[1]
        up_row = sample * call.up_strides[0] + token * call.up_strides[1]
        residual_row = sample * call.residual_strides[0] + token * call.residual_strides[1]
        for i in range(0, width, LANES):
            x = load(call.x, x_row + i, width - i)
            if call.bias is not None:
                x = x + load(call.bias, sample * call.bias_strides[0] + i, width - i)
            if call.residual is not None:
                x = x + load(call.residual, residual_row + i, width - i)
            if call.is_relu:
                y = larger(0, x)
            else:
                exponent = x * fma(x * x, call.cubic, call.linear) if call.is_cubic else x * call.linear
                y = x / (1 + exp2(smaller(128, exponent)))
            if call.up is not None:
                y = y * load(call.up, up_row + i, width - i)
            store(call.out, row * width + i, width - i, y)


def plan_activation(call: ActivationCall) -> Plan:
    x, (linear, cubic) = call.x, EXPONENTS.get(call.function, (0.0, 0.0))
    outputs = {"out": fresh(x, dtype=x.dtype if call.quantize is None else torch.float32)}
    strides = named_strides(2, x=x, up=call.up, residual=call.residual) | named_strides(1, bias=call.bias)
    curve = {"is_relu": call.function == "relu", "linear": linear, "cubic": cubic, "is_cubic": cubic != 0}
    return then_quantizing(plan_rows(activation_rows, call, outputs, **strides, **curve), call)
