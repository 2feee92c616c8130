"""The first half of an MLP: a linear layer and its GELU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope._checks import FLOATS, check_shape, check_tensor
from kinetrope._tensors import may_overwrite
from kinetrope.kernels.activation.call import LinearGeluCall
from kinetrope.runtime import Op, library_route, twin_route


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


def _twin(call: LinearGeluCall) -> list[Tensor]:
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


def _check(call: LinearGeluCall) -> None:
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
    [library_route("cublas", "cuBLAS's product", _in_the_epilogue, _beyond_cublas, _is_wide), twin_route(_twin)],
    fake=lambda call: [call.x.new_empty(*call.x.shape[:-1], call.weight.shape[0])],
    check=_check,
)
