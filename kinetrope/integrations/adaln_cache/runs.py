"""The timesteps that diffusers' own schedulers give.

They are not always a contract's: diffusers counts grid points rather than forwards, and rounds an explicit schedule's
noise levels to float32 before it subtracts them from 1.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kinetrope._checks import check_int
from kinetrope.integrations.adaln_cache.schedule import (
    IMAGE_TIMESTEP,
    MAX_STEPS,
    AdaLNSchedule,
    Plan,
    plans_of,
    variant_of,
)

# The caller's mode, num_inference_steps, sigmas and schedulers.
RunArguments = tuple[str | Sequence[str] | None, int | None, Sequence[float] | None, Sequence[Any] | None]


@dataclass(frozen=True)
class Run:
    """`schedulers` are the live ones, which later say what a run that misses was asked for."""

    modes: tuple[str, ...]
    arguments: dict[str, Any]
    shifts: tuple[float, ...]
    plans: list[Plan]
    schedulers: Sequence[Any] = ()

    @property
    def variant(self) -> str:
        return variant_of(self.modes[0])

    @property
    def steps(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.arguments.items())

    def __str__(self) -> str:
        return f"{' and '.join(self.modes)} at {self.steps}, with shifts {' and '.join(map(str, self.shifts))}"

    def advice(self, plan: Plan) -> str:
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


def describe_run(arguments: RunArguments, pipeline: object, stored: AdaLNSchedule | None) -> Run | None:
    """The run that the caller named, with what is left out taken from the sidecar's schedule. None if there is none."""
    mode, steps, sigmas, schedulers = arguments
    if steps is not None and sigmas is not None:
        raise ValueError("give num_inference_steps or sigmas, not both")
    named = steps is not None or sigmas is not None
    modes = modes_of(mode) or ((stored.mode,) if stored else ())
    if not named and stored is None:
        return None
    if not modes:
        raise ValueError("mode must be given with the steps, such as mode='t2va' or mode=('t2va', 'fl2va')")
    if schedulers is None and pipeline is not None:
        schedulers = getattr(pipeline, "scheduler", None), getattr(pipeline, "audio_scheduler", None)
    if stored is not None and not named:
        if schedulers is None:  # a loop of the caller's own, which follows the contract
            plans = [plan for each in modes for plan in replace(stored, mode=each).plans()]
            return Run(modes, _arguments_of(stored), (stored.flow_shift, stored.audio_flow_shift), plans)
        given = _arguments_of(stored)
    elif sigmas is None:
        check_int("num_inference_steps", steps, 2, MAX_STEPS + 1)
        given = {"num_inference_steps": steps}
    else:
        check_int("the length of sigmas", len(sigmas), 2, MAX_STEPS + 1)
        given = {"sigmas": [float(sigma) for sigma in sigmas]}

    pair = schedulers if isinstance(schedulers, list | tuple) else ()
    if len(pair) != 2 or not all(hasattr(each, "set_timesteps") and hasattr(each, "shift") for each in pair):
        raise ValueError(
            "the steps need two MiniMaxH3Schedulers: attach to a pipeline that has loaded them, or pass "
            f"schedulers=(video, audio). Got {schedulers!r:.80}"
        )
    video, audio = (_timesteps(scheduler, given) for scheduler in pair)
    plans = plans_of(modes, video, audio, getattr(pipeline, "keyframe_noise_aug", IMAGE_TIMESTEP))
    return Run(modes, given, tuple(scheduler.shift for scheduler in pair), plans, pair)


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
        cause = f"It is for {', '.join(f'{name}={value}' for name, value in _arguments_of(stored).items())}"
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


def _timesteps(scheduler: Any, arguments: dict[str, Any]) -> list[float]:
    scheduler = copy.deepcopy(scheduler)
    scheduler.set_timesteps(**arguments)
    return scheduler.timesteps.tolist()
