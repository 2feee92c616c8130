"""The formulas of the ops in 8 bits. A formula takes a `Quantized` argument as the numbers that it stands for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.kernels.quantize.call import EIGHT_BITS
from kinetrope.ops.quantize.op import Quantized


def quantize(x: Tensor, dtype: torch.dtype) -> Quantized:
    largest = x.float().abs().amax(-1, keepdim=True)
    scales = largest / torch.full_like(largest, EIGHT_BITS[dtype])
    values = x.float() / scales.clamp(min=1e-30)
    return Quantized((values.round() if dtype is torch.int8 else values).to(dtype), scales)


def quantized_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, None if bias is None else bias.to(x.dtype))
