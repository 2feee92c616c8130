"""The formula of `activation`."""

import torch.nn.functional as F
from torch import Tensor


def activation(
    x: Tensor, function: str, *, up: Tensor | None = None, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    x = x if bias is None else x + bias.unsqueeze(-2)
    x = x if residual is None else x + residual
    y = F.gelu(x, approximate="tanh") if function == "gelu_tanh" else getattr(F, function)(x)
    return y if up is None else y * up
