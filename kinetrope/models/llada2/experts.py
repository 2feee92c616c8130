"""The routed experts: stacked weights, and two matrix products for all of them."""

from torch import Tensor, nn

from kinetrope.models.quantized import QuantizedWeight
from kinetrope.ops import Quantized, expert_mlp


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
        return expert_mlp(x, chosen, self.gate_up_proj, self.down_proj)


class QuantizedExperts(nn.Module):
    """The same in 8 bits. A few tokens meet each expert, so reading it is the cost, and x stays as it is."""

    def __init__(self, gate_up_proj: QuantizedWeight, down_proj: QuantizedWeight) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = gate_up_proj, down_proj

    def weights_of(self, expert: int) -> list[Quantized]:
        return [Quantized(stack.values[expert], stack.scales[expert]) for stack in (self.gate_up_proj, self.down_proj)]

    def forward(self, x: Tensor, chosen: Tensor, refresh: bool = False) -> Tensor:
        return expert_mlp(x, chosen, self.gate_up_proj.rows, self.down_proj.rows)
