"""The formula of `activation`."""

import torch.nn.functional as F
from torch import Tensor


def activation(
    x: Tensor, function: str, *, up: Tensor | None = None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    y = x if bias is None else x + bias.unsqueeze(-2)
    y = y if residual is None else y + residual
    y = F.gelu(y, approximate="tanh") if function == "gelu_tanh" else getattr(F, function)(y)
    return (y if up is None else y * up).to(x.dtype)
