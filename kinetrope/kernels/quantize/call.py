"""The arguments of the ops in 8 bits, which `kinetrope.ops` explains."""

from dataclasses import dataclass

import torch
from torch import Tensor

# The largest value of each 8-bit dtype, which a row's largest magnitude becomes.
EIGHT_BITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
LEAST_DIVISOR = 2.0**-126  # so that a row of zeros gives zeros


def bits_of(dtype: torch.dtype | None) -> str:
    return "int8" if dtype is torch.int8 else "fp8" if dtype is torch.float8_e4m3fn else "16-bit"


@dataclass
class QuantizeCall:
    """It returns the values, and then the scales."""

    x: Tensor
    quantize: torch.dtype


@dataclass
class QuantizedLinearCall:
    x: Tensor
    x_scales: Tensor
    weight: Tensor
    weight_scales: Tensor
    bias: Tensor | None
    dtype: torch.dtype
