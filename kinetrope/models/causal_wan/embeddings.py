"""The small layers around the blocks: into tokens, and out of them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kinetrope.models.causal_wan.config import CLIP_WIDTH, CausalWanConfig
from kinetrope.ops import AdaLN, rope_table


def frequencies(width: int, device: torch.device) -> Tensor:
    """float64 `[width / 2]`, for a sinusoid or a rotary section of that many channels."""
    return 10000.0 ** (torch.arange(0, width, 2, dtype=torch.float64, device=device) / -width)


def sinusoid(timesteps: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """cos and sin, each `[..., width / 2]`."""
    return rope_table(timesteps[..., None], [frequencies(width, timesteps.device)])


class TwoLayers(nn.Sequential):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.layer1 = nn.Linear(inputs, hidden)
        self.relu = nn.ReLU()
        self.layer2 = nn.Linear(hidden, outputs)


class ActionEncoder(nn.Module):
    def __init__(self, config: CausalWanConfig) -> None:
        super().__init__()
        self.W1 = nn.Linear(config.action_dim, config.dim)
        self.W2 = nn.Linear(2 * config.dim, config.dim)
        self.W3 = nn.Linear(config.dim, config.dim)

    def forward(self, action: Tensor, timesteps: Tensor) -> Tensor:
        x = self.W1(action)
        cos, sin = (half.to(x.dtype).expand(*x.shape[:2], -1) for half in sinusoid(timesteps, x.shape[-1]))
        return self.W3(F.silu(self.W2(torch.cat([x, sin, cos], -1))))


class ImageEmbedding(nn.Sequential):
    def __init__(self, config: CausalWanConfig) -> None:
        super().__init__()
        self.proj = nn.Sequential(
            AdaLN(CLIP_WIDTH, affine=True, eps=1e-5),
            nn.Linear(CLIP_WIDTH, CLIP_WIDTH),
            nn.GELU(),
            nn.Linear(CLIP_WIDTH, config.dim),
            AdaLN(config.dim, affine=True, eps=1e-5),
        )


def patchify(video: Tensor, patch: tuple[int, int, int]) -> Tensor:
    """`[B,C,F,H,W]` to tokens by frame, row and column, with the channel slowest, as a convolution reads it."""
    cells = video.unflatten(4, (-1, patch[2])).unflatten(3, (-1, patch[1]))
    return cells.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(1, 3)


def unpatchify(tokens: Tensor, grid: tuple[int, int, int], patch: tuple[int, int, int]) -> Tensor:
    """Tokens with the channel fastest, to `[B,C,F,H,W]`."""
    cells = tokens.unflatten(2, (*patch[1:], -1)).unflatten(1, grid)
    return cells.permute(0, 6, 1, 2, 4, 3, 5).flatten(5).flatten(3, 4)
