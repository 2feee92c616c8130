"""The four sets of constants that upstream rounds to bfloat16 when it serves the model. All are made on the CPU."""

import math

import torch
from torch import Tensor

from kinetrope.models.waypoint.config import WaypointConfig

FOURIER_FEATURES = 512


def noise_levels(config: WaypointConfig) -> Tensor:
    return _as_served(torch.tensor(config.scheduler_sigmas, dtype=torch.float32, device="cpu"), config)


def noise_features(config: WaypointConfig) -> Tensor:
    """`[levels, 512]`: the Fourier features of each noise level."""
    freqs = torch.logspace(0, -1, FOURIER_FEATURES // 2, base=10000.0, dtype=torch.float32, device="cpu")
    phases = 1000 * noise_levels(config)[:, None] * _as_served(freqs, config)
    return math.sqrt(2) * torch.cat([phases.sin(), phases.cos()], -1)


def rotary_freqs(config: WaypointConfig) -> list[Tensor]:
    """For x, y and time, in float64. Each frequency serves two consecutive pairs of channels."""
    pairs = config.head_dim // 8
    highest = config.rope_nyquist_frac * min(config.height, config.width) / 2
    space = math.pi * torch.linspace(1, highest, (pairs + 1) // 2, dtype=torch.float32, device="cpu")
    time = config.rope_theta ** -(torch.arange(pairs, dtype=torch.float32, device="cpu") / pairs)
    space, time = (_as_served(freqs, config).double().repeat_interleave(2) for freqs in (space, time))
    return [space[:pairs], space[:pairs], time]


def _as_served(values: Tensor, config: WaypointConfig) -> Tensor:
    return values if config.exact_constants else values.bfloat16().float()
