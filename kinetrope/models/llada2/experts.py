"""The routed experts: stacked weights, and two matrix products for all of them."""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Up to here a GPU takes longer to read an expert than to multiply every row by it.
FEW_ROWS = 128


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
    """`[T,K,D]`: what the experts `chosen` `[T,K]` make of x `[T,D]`. Where the id is E or more it is undefined."""
    if grouped_mm_serves(x, down):
        return _grouped(x, chosen, gate_up, down)
    parts = zip(x.split(FEW_ROWS), chosen.split(FEW_ROWS), strict=True)
    return torch.cat([_batched(*part, gate_up, down) for part in parts])


def grouped_mm_serves(x: Tensor, down: Tensor) -> bool:
    if x.dtype is torch.float64 or any(width * x.dtype.itemsize % 16 for width in down.shape[1:]):
        return False
    if x.is_cuda and not _has_grouped_kernel(x.device, x.dtype, len(down)):
        # torch then reads the offsets on the host and launches a product for each expert. Only a prompt repays that.
        return len(x) > FEW_ROWS and not torch.compiler.is_compiling() and not torch.cuda.is_current_stream_capturing()
    return x.dtype is torch.bfloat16 or (x.is_cpu and not torch.compiler.is_compiling())


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype, experts: int) -> bool:
    """torch 2.11 has one for Hopper and data-centre Blackwell."""
    built = sys.platform == "linux" and torch.version.hip is None
    return (
        built and dtype is torch.bfloat16 and experts < 1024 and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


def _grouped(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Sorts the pairs of token and expert by expert, so that each expert multiplies one run of rows."""
    experts, order = chosen.flatten().sort(stable=True)
    # Not bincount, which waits for the device to learn its own length.
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    hidden = swiglu(F.grouped_mm(x.index_select(0, order // chosen.shape[1]), gate_up.mT, offs=ends))
    outputs = F.grouped_mm(hidden, down.mT, offs=ends)
    return torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)


def _batched(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Runs every expert on every row and keeps the chosen results. It reads idle experts too, but no offsets."""
    hidden = swiglu(F.linear(x, gate_up.flatten(0, 1)).unflatten(1, gate_up.shape[:2]))
    outputs = torch.bmm(hidden.transpose(0, 1), down.mT)
    return outputs[chosen.clamp(max=len(down) - 1), torch.arange(len(x), device=x.device)[:, None]]
