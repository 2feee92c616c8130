"""SiLU that gives a world the same bits in any row of a batch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def silu(x: Tensor) -> Tensor:
    # On a CPU torch rounds the last few elements of each thread's share differently, wherever those happen to fall.
    if x.is_cpu and not torch.compiler.is_compiling() and len(x) > 1:
        return torch.stack([F.silu(row) for row in x])
    return F.silu(x)
