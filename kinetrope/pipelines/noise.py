"""Noise that depends on a seed and a frame's number alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

_MASK = 2**64 - 1


def draw_noise(seed: int, frame: int, shape: Sequence[int], device: torch.device) -> Tensor:
    """The float32 noise of one frame of one rollout. Torch's global generator is left alone."""
    generator = torch.Generator(device).manual_seed(_splitmix64(_splitmix64(seed) + frame))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=device)


def _splitmix64(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return x ^ (x >> 31)
