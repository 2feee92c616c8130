"""The arguments of the experts' ops, which `kinetrope.ops` explains."""

from dataclasses import dataclass

import torch
from torch import Tensor

MOST_EXPERTS = 4096  # a token's scores stay in one warp's registers

FEW_ROWS = 16  # of a group: the fewest that a tile can have


@dataclass
class GroupedCall:
    x: Tensor
    weight: Tensor
    ends: Tensor
    tf32: bool
    dtype: torch.dtype
    x_scales: Tensor | None = None
    weight_scales: Tensor | None = None


@dataclass
class RouterCall:
    """It returns the chosen experts, and then their shares."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    count: int
    groups: int
    kept_groups: int
    normalise: bool
    scale: float


@dataclass
class ExpertCall:
    x: Tensor
    chosen: Tensor
    gate_up: Tensor
    down: Tensor
    tf32: bool
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None


@dataclass
class WeightedSumCall:
    values: Tensor
    shares: Tensor
    base: Tensor | None
