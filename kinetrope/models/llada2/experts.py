"""The routed experts: stacked weights, and two matrix products for all of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope.ops import grouped_linear


class Experts(nn.Module):
    """`gate_up_proj` is `[E, 2F, D]`, each expert's gate above its up projection, and `down_proj` is `[E, D, F]`."""

    def __init__(self, gate_up_proj: Tensor, down_proj: Tensor) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(gate_up_proj, requires_grad=False)
        self.down_proj = nn.Parameter(down_proj, requires_grad=False)

    def weights_of(self, expert: int) -> tuple[Tensor, Tensor]:
        """Views of one expert's two matrices."""
        return self.gate_up_proj[expert], self.down_proj[expert]

    def forward(self, x: Tensor, chosen: Tensor, refresh: bool = False) -> Tensor:
        return run_experts(x, chosen, self.gate_up_proj, self.down_proj)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def run_experts(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """`[T,K,D]`: what the experts `chosen` `[T,K]` make of x `[T,D]`. Where the id is E or more it is 0.

    The pairs of token and expert are sorted by expert, so that each expert multiplies one run of rows.
    """
    experts, order = chosen.flatten().sort(stable=True)
    # Not bincount, which waits for the device to learn its own length.
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    hidden = swiglu(grouped_linear(x.index_select(0, order // chosen.shape[1]), gate_up, ends))
    outputs = grouped_linear(hidden, down, ends)
    return torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)
