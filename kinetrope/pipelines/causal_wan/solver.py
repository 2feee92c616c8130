"""Second-order UniPC for flow matching (Zhao et al., 2023), in its data-prediction form."""

import math
from collections.abc import Sequence

from torch import Tensor

_HIGHEST = 0.9990000128746033  # 0.999 in float32, on which the truncated timesteps depend


def noise_levels(steps: int, shift: float, final: float = 0.0) -> list[float]:
    """`steps + 1` levels, falling from nearly 1 to `final`."""
    even = [_HIGHEST * (1 - step / steps) for step in range(steps + 1)]
    levels = [shift * level / (1 + (shift - 1) * level) for level in even]
    if not 0 <= final < levels[0]:
        raise ValueError(f"video_inference_final_noise must be below the first level, {levels[0]:.4f}, got {final}")
    return [level * (levels[0] - final) / levels[0] + final for level in levels] if final else levels


def timesteps(levels: Sequence[float]) -> list[int]:
    """What the model is told at each step."""
    return [int(1000 * level) for level in levels[:-1]]


class UniPC:
    """Takes a `sample` down through the levels. Its coefficients are Python floats, so nothing waits for a GPU."""

    def __init__(self, levels: Sequence[float], sample: Tensor) -> None:
        self.sample = sample
        self._levels = levels
        self._log_snr = [math.log((1 - level) / level) if level else math.inf for level in levels]
        self._step = 0
        self._clean: list[Tensor] = []  # the last two estimates of the clean sample
        self._first_order = sample  # the last move, before its second-order term

    def step(self, velocity: Tensor) -> None:
        """Given the model's velocity at `sample`, correct the move that led there, and make the next."""
        step, levels = self._step, self._levels
        clean = self.sample.sub(velocity, alpha=levels[step])
        corrected = self._corrected(clean) if step else self.sample
        self._clean = [*self._clean[-1:], clean]

        gain = self._gain(step)
        self.sample = self._first_order = (corrected * (levels[step + 1] / levels[step])).add_(clean, alpha=gain)
        if 0 < step < len(levels) - 2:
            self.sample = self._first_order.add(self._slope(step), alpha=gain / 2)
        self._step += 1

    def _corrected(self, clean: Tensor) -> Tensor:
        move = self._step - 1
        gain, surprise = self._gain(move), clean - self._clean[-1]
        if move == 0:
            return self._first_order.add(surprise, alpha=gain / 2)
        h = self._length(move)
        decay = math.expm1(-h)
        g1 = -decay / h - 1
        g2 = -g1 / h - 0.5
        rho1 = (g1 - 2 * g2) / (decay * (1 + self._length(move - 1) / h))
        rho2 = g1 / decay - rho1
        return self._first_order.add(self._slope(move), alpha=gain * rho1).add_(surprise, alpha=gain * rho2)

    def _length(self, move: int) -> float:
        return self._log_snr[move + 1] - self._log_snr[move]

    def _gain(self, move: int) -> float:
        """The weight of the clean estimate in a first-order move."""
        return (self._levels[move + 1] - 1) * math.expm1(-self._length(move))

    def _slope(self, move: int) -> Tensor:
        """How much the clean estimate would change over this move, at the rate of the one before."""
        return (self._clean[1] - self._clean[0]) * (self._length(move) / self._length(move - 1))
