"""The arguments of the activations, which `kinetrope.ops` explains."""

from dataclasses import dataclass
from math import e, log2, pi, sqrt

import torch
from torch import Tensor

# For each smooth activation, the a and b for which it is x / (1 + 2^(a·x + b·x³)).
EXPONENTS = {"silu": (-log2(e), 0.0), "gelu_tanh": (-log2(e) * sqrt(8 / pi), -log2(e) * sqrt(8 / pi) * 0.044715)}


@dataclass
class ActivationCall:
    x: Tensor
    up: Tensor | None
    bias: Tensor | None
    function: str
    residual: Tensor | None = None
    quantize: torch.dtype | None = None


@dataclass
class LinearGeluCall:
    x: Tensor
    weight: Tensor
    bias: Tensor
