"""Which timesteps each forward of a run is given."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kinetrope._checks import check_choice, check_int, check_number

Plan = tuple[float, ...]

MAX_STEPS = 10_000
IMAGE_TIMESTEP = 0.999  # conditioning pictures are all but clean

_PRESENT = {
    "t2va": ("video", "audio"),
    "fl2va": ("video", "audio", "image"),
    "ref2va-image": ("video", "audio", "image"),
    "ref2va-audio": ("video", "audio", "audio_ref"),
    "ref2va-mixed": ("video", "audio", "image", "audio_ref"),
}
MODES = tuple(_PRESENT)
VARIANTS = ("fl2va", "ref2va")


@dataclass(frozen=True)
class AdaLNSchedule:
    """The contract of a run, which fixes every timestep in it.

    Attributes:
        mode: "t2va", "fl2va", "ref2va-image", "ref2va-audio" or "ref2va-mixed".
        num_steps: the number of forwards. diffusers' `num_inference_steps` is one more.
        base_schedule: `num_steps + 1` noise levels before the shift, falling from at most 1 to 0. Uniform if None.
    """

    mode: str
    num_steps: int = 50
    base_schedule: Sequence[float] | None = None
    flow_shift: float = 12.0
    audio_flow_shift: float = 3.0

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, MODES)
        check_int("num_steps", self.num_steps, 2 if self.base_schedule is None else 1, MAX_STEPS)
        if self.base_schedule is not None:
            object.__setattr__(self, "base_schedule", _checked_levels(self.base_schedule, self.num_steps))
        for name in ("flow_shift", "audio_flow_shift"):
            shift = getattr(self, name)
            check_number(name, shift)
            if shift <= 0:
                raise ValueError(f"{name} must be positive, got {shift}")
            if not np.isfinite(self._timesteps(shift)).all():
                raise ValueError(f"{name} is too small to give finite timesteps, got {shift}")
            object.__setattr__(self, name, float(shift))

    @property
    def variant(self) -> str:
        """Which of the two transformers runs this mode."""
        return variant_of(self.mode)

    def plans(self) -> list[Plan]:
        """The distinct float32 timesteps of each forward, ascending. A plan equal to an earlier one is left out."""
        video, audio = self._timesteps(self.flow_shift), self._timesteps(self.audio_flow_shift)
        return plans_of([self.mode], video.tolist(), audio.tolist())

    def _timesteps(self, shift: float) -> NDArray[np.float64]:
        levels = _uniform_levels(self.num_steps) if self.base_schedule is None else np.array(self.base_schedule[:-1])
        rounded = levels.dtype.type  # a uniform schedule is shifted in float32, and an explicit one in float64
        with np.errstate(all="ignore"):
            sigmas = rounded(shift) * levels / (rounded(1) + rounded(shift - 1) * levels)
        return 1 - sigmas.astype(np.float64)


def variant_of(mode: str) -> str:
    check_choice("mode", mode, MODES)
    return "ref2va" if mode.startswith("ref2va") else "fl2va"


def plans_of(
    modes: Iterable[str], video: Sequence[float], audio: Sequence[float], image: float = IMAGE_TIMESTEP
) -> list[Plan]:
    steps = [
        {"video": video_time, "audio": audio_time, "image": max(video_time, image), "audio_ref": 1.0}
        for video_time, audio_time in zip(video, audio, strict=False)
    ]
    plans = ({float(np.float32(step[kind])) for kind in _PRESENT[mode]} for mode in modes for step in steps)
    return list(dict.fromkeys(tuple(sorted(plan)) for plan in plans))


def _uniform_levels(steps: int) -> NDArray[np.float32]:
    """`torch.linspace(1, 0, steps + 1)[:-1]` with a fused multiply-add, which not every build of torch uses."""
    place, delta = np.arange(steps, dtype=np.float64), float(np.float32(-1 / steps))
    return np.where(place < (steps + 1) // 2, 1 + delta * place, -delta * (steps - place)).astype(np.float32)


def _checked_levels(levels: Sequence[float], steps: int) -> tuple[float, ...]:
    if not isinstance(levels, list | tuple):
        raise TypeError(f"base_schedule must be a list of numbers or None, got {type(levels).__name__}")
    if len(levels) != steps + 1:
        raise ValueError(f"base_schedule must have num_steps + 1 = {steps + 1} entries, got {len(levels)}")
    for level in levels:
        check_number("each entry of base_schedule", level)
    if levels[0] > 1 or levels[-1] != 0 or any(later >= earlier for earlier, later in pairwise(levels)):
        raise ValueError(f"base_schedule must fall strictly from at most 1 to exactly 0, got {list(levels)}")
    return tuple(map(float, levels))
