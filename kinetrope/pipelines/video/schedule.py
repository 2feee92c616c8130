"""The few denoising steps that make one chunk."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kinetrope.models.causal_wan.state import CausalWanState
from kinetrope.models.causal_wan.transformer import CausalWan, Conditioning


class Schedule:
    """A chunk's noise `levels`, and their `timesteps` and then the commit's, `[K + 1, 1, 1]`."""

    def __init__(self, steps: Sequence[float], shift: float, device: torch.device) -> None:
        even = torch.tensor([*steps, 0], dtype=torch.float32, device="cpu") / 1000  # upstream's are float32 too
        levels = shift * even / (1 + (shift - 1) * even)
        self.levels, self.timesteps = levels[:-1].tolist(), (1000 * levels)[:, None, None].to(device)

    def denoise(
        self, model: CausalWan, noise: Tensor, prompts: Conditioning, state: CausalWanState, stream_ids: Tensor
    ) -> Tensor:
        """Each step estimates the clean chunk, which the next one buries in fresh noise. The last is committed."""
        run, clean = partial(model, conditioning=prompts, state=state, stream_ids=stream_ids), None
        for level, timestep, fresh in zip(self.levels, self.timesteps, noise, strict=False):
            noisy = fresh if clean is None else clean.lerp(fresh, level)
            clean = noisy.sub(run(noisy, timestep)[0], alpha=level)
        assert clean is not None
        run(clean, self.timesteps[-1], commit=True)
        return clean.to(model.dtype)
