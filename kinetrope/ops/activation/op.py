"""An MLP's activation: with the bias before it and the gate's product after it, or with the linear layer before it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope._checks import FLOATS, check_choice, check_optional, check_shape, check_tensor
from kinetrope._tensors import is_readable, may_overwrite, widened
from kinetrope.kernels.activation.call import ActivationCall, LinearGeluCall
from kinetrope.ops.quantize.op import check_rows, fake_result, finished, is_quantizing, last_result
from kinetrope.runtime import Op, library_route, own_routes, public, twin_route

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


@public
def activation(
    x: Tensor,
    function: str,
    *,
    up: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    quantize: torch.dtype | None = None,
) -> Any:
    """`f(x + bias + residual) · up` in float32, rounded once. Whatever is None is left out.

    Args:
        x: `[B,S,C]` or `[T,C]`.
        function: f is `"silu"`, `"gelu_tanh"` or `"relu"`.
        up: like x. With `"silu"` this is SwiGLU, and the two may be halves of one projection.
        bias: `[C]`, or `[B,C]` for an x with a batch.
        residual: like x.
        quantize: as in `adaln`.
    """
    return last_result(_ACTIVATION(ActivationCall(x, up, bias, function, residual, quantize)), quantize)


def _twin(call: ActivationCall) -> list[Tensor]:
    x = widened(call.x)
    if call.bias is not None:
        x = x + call.bias.to(x.dtype).unsqueeze(-2)
    x, function = x if call.residual is None else x + call.residual, FUNCTIONS[call.function]
    # On a CPU torch rounds the last few elements of each thread's share differently, wherever those happen to fall.
    # Taken one by one, a sample has the same bits in any row of a batch.
    y = torch.stack([function(each) for each in x]) if is_readable(x) and x.dim() == 3 and len(x) > 1 else function(x)
    return finished(y if call.up is None else y * call.up, call.x, call.quantize)


def _check(call: ActivationCall) -> None:
    x = call.x
    check_rows(call)
    check_choice("function", call.function, list(FUNCTIONS))
    check_optional("up", call.up, [x.dtype], x.shape, why="as x", beside=("x", x))
    check_optional("residual", call.residual, [x.dtype], x.shape, why="as x", beside=("x", x))
    shapes = x.shape[-1:], (*x.shape[:-2], x.shape[-1])
    check_optional("bias", call.bias, FLOATS, *shapes, why="shared, or for each sample", beside=("x", x))


_ACTIVATION = Op(
    "activation",
    ActivationCall,
    own_routes(_twin, "forward:plan_activation", "cpu:plan_activation"),
    fake=lambda call: fake_result(call.x, call.quantize),
    check=_check,
    is_8bit=is_quantizing,
)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`gelu(x · weightᵀ + bias)`, with the tanh form of GELU.

    On a GPU, in 16 bits and without gradients, cuBLAS applies the GELU as it stores the product. That saves reading and
    writing an MLP's largest tensor once more. Elsewhere it is torch's two functions.

    Args:
        x: `[...,K]`.
        weight: `[N,K]`.
        bias: `[N]`.
    """
    return _LINEAR_GELU(LinearGeluCall(x, weight, bias))[0]


def _linear_twin(call: LinearGeluCall) -> list[Tensor]:
    y = F.linear(call.x, call.weight, call.bias)
    gelu = torch.ops.aten.gelu_ if may_overwrite(y) else F.gelu
    return [gelu(y, approximate="tanh")]


def _in_the_epilogue(call: LinearGeluCall) -> list[Tensor]:
    x, weight = call.x, call.weight
    y = _torch.addmm_activation(call.bias, x.reshape(-1, x.shape[-1]), weight.T, use_gelu=True)
    return [y.view(*x.shape[:-1], weight.shape[0])]


def _beyond_cublas(call: LinearGeluCall) -> str | None:
    if not (call.x.is_cuda or call.x.is_meta):
        return "the tensors are not on a GPU"
    return "it takes no empty tensors" if call.x.numel() == 0 or call.weight.numel() == 0 else None


def _is_wide(call: LinearGeluCall) -> str | None:
    return None if call.x.dtype.itemsize == 2 else "nothing promises that its GELU is exact beyond 16 bits"


def _check_linear(call: LinearGeluCall) -> None:
    x, weight = call.x, call.weight
    check_tensor("x", x, FLOATS)
    if x.dim() == 0:
        raise ValueError("x must have shape [...,K], got []")
    check_tensor("weight", weight, [x.dtype], "N,K", beside=("x", x))
    check_shape("weight", weight, (weight.shape[0], x.shape[-1]), why="x's width")
    check_tensor("bias", call.bias, [x.dtype], weight.shape[:1], why="one for each output", beside=("x", x))


_LINEAR_GELU = Op(
    "linear_gelu",
    LinearGeluCall,
    [library_route("cublas", "cuBLAS's product", _in_the_epilogue, _beyond_cublas, _is_wide), twin_route(_linear_twin)],
    fake=lambda call: [call.x.new_empty(*call.x.shape[:-1], call.weight.shape[0])],
    check=_check_linear,
)
