"""Which timesteps each forward of a run is given: by a sidecar's contract, or by diffusers' schedulers."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from kinetrope._checks import check_choice, check_int, check_number, check_type

Timesteps = tuple[float, ...]  # the distinct ones of one forward, ascending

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
Variant = Literal["fl2va", "ref2va"]
VARIANTS = get_args(Variant)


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
    def variant(self) -> Variant:
        """Which of the two transformers runs this mode."""
        return variant_of(self.mode)

    def plans(self) -> list[Timesteps]:
        """The distinct float32 timesteps of each forward, ascending. A plan equal to an earlier one is left out."""
        video, audio = self._timesteps(self.flow_shift), self._timesteps(self.audio_flow_shift)
        return plans_of([self.mode], video.tolist(), audio.tolist())

    def _timesteps(self, shift: float) -> NDArray[np.float64]:
        levels = _uniform_levels(self.num_steps) if self.base_schedule is None else np.array(self.base_schedule[:-1])
        rounded = levels.dtype.type  # a uniform schedule is shifted in float32, and an explicit one in float64
        with np.errstate(all="ignore"):
            sigmas = rounded(shift) * levels / (rounded(1) + rounded(shift - 1) * levels)
        return 1 - sigmas.astype(np.float64)


def variant_of(mode: str) -> Variant:
    check_choice("mode", mode, MODES)
    return "ref2va" if mode.startswith("ref2va") else "fl2va"


def plans_of(
    modes: Iterable[str], video: Sequence[float], audio: Sequence[float], image: float = IMAGE_TIMESTEP
) -> list[Timesteps]:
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
    check_type("base_schedule", levels, (list, tuple), "be a list of numbers or None")
    if len(levels) != steps + 1:
        raise ValueError(f"base_schedule must have num_steps + 1 = {steps + 1} entries, got {len(levels)}")
    for level in levels:
        check_number("each entry of base_schedule", level)
    if levels[0] > 1 or levels[-1] != 0 or any(later >= earlier for earlier, later in pairwise(levels)):
        raise ValueError(f"base_schedule must fall strictly from at most 1 to exactly 0, got {list(levels)}")
    return tuple(map(float, levels))


@dataclass(frozen=True)
class Run:
    """The timesteps that diffusers' own schedulers give.

    They are not always a contract's: diffusers counts grid points rather than forwards, and rounds an explicit
    schedule's noise levels to float32 before it subtracts them from 1. `schedulers` are the live ones, which later say
    what a run that misses was asked for.
    """

    modes: tuple[str, ...]
    arguments: dict[str, Any]
    shifts: tuple[float, ...]
    plans: list[Timesteps]
    schedulers: Sequence[Any] = ()

    def __str__(self) -> str:
        modes, shifts = " and ".join(self.modes), " and ".join(map(str, self.shifts))
        return f"{modes} at {_spell(self.arguments)}, with shifts {shifts}"

    def advice(self, plan: Timesteps) -> str:
        """What to do about timesteps that are not among the plans."""
        again = "this run's mode and steps"
        live = self.schedulers[0].timesteps if self.schedulers else None
        if live is not None and "sigmas" not in self.arguments and set(plan) & set(live.tolist()):
            if len(live) + 1 != self.arguments["num_inference_steps"]:
                again = f"num_inference_steps={len(live) + 1}, or a sidecar built with --steps {len(live)}"
        return f"The cache holds {self}. Run that, or load the model again and attach with {again}"


def modes_of(mode: str | Sequence[str] | None) -> tuple[str, ...]:
    modes = () if mode is None else tuple(mode) if isinstance(mode, list | tuple) else (mode,)
    if len({variant_of(each) for each in modes}) > 1:
        raise ValueError(f"mode must be of one transformer, got {mode}: attach to each in turn")
    return modes


def steps_of(num_inference_steps: int | None, sigmas: Sequence[float] | None) -> dict[str, Any]:
    """The arguments for diffusers' `set_timesteps`, or none if the caller named no steps."""
    if num_inference_steps is not None and sigmas is not None:
        raise ValueError("give num_inference_steps or sigmas, not both")
    if num_inference_steps is not None:
        check_int("num_inference_steps", num_inference_steps, 2, MAX_STEPS + 1)
        return {"num_inference_steps": num_inference_steps}
    if sigmas is not None:
        check_int("the length of sigmas", len(sigmas), 2, MAX_STEPS + 1)
        return {"sigmas": [float(sigma) for sigma in sigmas]}
    return {}


def describe_run(
    modes: tuple[str, ...], steps: dict[str, Any], schedulers: Any, pipeline: object, stored: AdaLNSchedule | None
) -> Run:
    """The run that the caller named, with what is left out taken from the pipeline and the sidecar's schedule."""
    if schedulers is None and pipeline is not None:
        schedulers = getattr(pipeline, "scheduler", None), getattr(pipeline, "audio_scheduler", None)
    if stored is not None:
        modes = modes or (stored.mode,)
        if not steps and schedulers is None:  # a loop of the caller's own, which follows the contract
            plans = [plan for each in modes for plan in replace(stored, mode=each).plans()]
            return Run(modes, _arguments_of(stored), (stored.flow_shift, stored.audio_flow_shift), plans)
        steps = steps or _arguments_of(stored)
    if not steps:
        raise ValueError("to do without the projections, give a sidecar, or mode with num_inference_steps or sigmas")
    if not modes:
        raise ValueError("mode must be given with the steps, such as mode='t2va' or mode=('t2va', 'fl2va')")
    pair = schedulers if isinstance(schedulers, list | tuple) else ()
    if len(pair) != 2 or not all(hasattr(each, "set_timesteps") and hasattr(each, "shift") for each in pair):
        raise ValueError(
            "the steps need two MiniMaxH3Schedulers: attach to a pipeline that has loaded them, or pass "
            f"schedulers=(video, audio). Got {schedulers!r:.80}"
        )
    video, audio = map(copy.deepcopy, pair)
    video.set_timesteps(**steps)
    audio.set_timesteps(**steps)
    image = getattr(pipeline, "keyframe_noise_aug", IMAGE_TIMESTEP)
    plans = plans_of(modes, video.timesteps.tolist(), audio.timesteps.tolist(), image)
    return Run(modes, steps, (video.shift, audio.shift), plans, pair)


def check_covers(stored: AdaLNSchedule, run: Run, path: object) -> None:
    held = set(stored.plans())
    if not (missing := [plan for plan in run.plans if plan not in held]):
        return
    steps = run.arguments.get("num_inference_steps")
    if run.modes != (stored.mode,):
        cause = f"It is for {stored.mode} alone"
    elif steps is not None and stored.base_schedule is None and steps != stored.num_steps + 1:
        cause = (
            f"It holds {stored.num_steps} forwards, which diffusers calls num_inference_steps={stored.num_steps + 1}. "
            f"Use that, or build one with --steps {steps - 1}"
        )
    elif run.shifts != (stored.flow_shift, stored.audio_flow_shift):
        cause = f"Its shifts are {stored.flow_shift} and {stored.audio_flow_shift}"
    elif run.arguments != _arguments_of(stored):
        cause = f"It is for {_spell(_arguments_of(stored))}"
    else:
        cause = "These schedulers round or shift the same schedule differently"
    raise ValueError(
        f"the sidecar {path} lacks {len(missing)} of the {len(run.plans)} plans of {run}. {cause}. "
        "Without a sidecar, the tables are built from the schedulers themselves"
    )


def _arguments_of(schedule: AdaLNSchedule) -> dict[str, Any]:
    if schedule.base_schedule is None:
        return {"num_inference_steps": schedule.num_steps + 1}
    return {"sigmas": list(schedule.base_schedule)}


def _spell(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in arguments.items())
