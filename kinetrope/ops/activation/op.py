"""An MLP's activation, with the bias before it and the gate's product after it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope._checks import FLOATS, check_choice, check_optional
from kinetrope._tensors import is_readable, widened
from kinetrope.kernels.activation.call import ActivationCall
from kinetrope.ops.quantize.op import check_rows, fake_result, finished, is_quantizing, last_result
from kinetrope.runtime import Op, own_routes
from kinetrope.runtime.public import public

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
