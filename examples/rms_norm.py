"""An RMSNorm in Triton, as you might write one: `kinetrope verify adaln --with examples/rms_norm.py:rms_norm`."""

import torch
import triton
import triton.language as tl


@triton.jit
def rms_kernel(x: tl.tensor, weight: tl.tensor, out: tl.tensor, width: int, eps: float, BLOCK: tl.constexpr) -> None:
    column = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0) * width + column, column < width
    row = tl.load(x + place, mask=inside, other=0.0).to(tl.float32)
    row *= tl.rsqrt(tl.sum(row * row) / width + eps)
    tl.store(out + place, row * tl.load(weight + column, mask=inside), mask=inside)


def rms_norm(x: torch.Tensor, norm: str, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    if norm != "rms" or weight is None:
        raise NotImplementedError
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    rms_kernel[(x.numel() // width,)](x, weight, out, width, eps, triton.next_power_of_2(width))
    return out
