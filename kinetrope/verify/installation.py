"""What is installed, and what each op would run on."""

from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

import torch

from kinetrope.runtime import HOPPER, TRITON, target_of, tuning_file
from kinetrope.verify.cases import CASES, first_of_each_op
from kinetrope.verify.problem import Filler
from kinetrope.verify.survey import survey

_EXTRAS = {"numba": "cpu", "av": "video", "uvicorn": "play", "transformers": "transformers", "diffusers": "diffusers"}


@dataclass(frozen=True)
class OpRoute:
    op: str
    route: str | None
    runs: str
    why: str


def routes(device: torch.device) -> list[OpRoute]:
    """For the first case of each op. Where the route depends on the size, that is the real one."""
    found = []
    for case in first_of_each_op(CASES):
        try:
            call = survey(case.small.build(Filler(device, torch.bfloat16)))[0]
            if call.key is not None and device.type == "cuda":
                with suppress(torch.OutOfMemoryError):
                    call = survey(case.real.build(Filler(device, torch.bfloat16)))[0]
        except (ImportError, ValueError) as error:  # a forced backend that cannot run
            found.append(OpRoute(case.op, None, "nothing", str(error)))
            continue
        (route, why), is_hopper = call.chosen, target_of(device).name == "sm_90"
        if is_hopper and (obstacle := call.obstacles.get(HOPPER)):
            why += f"; not hopper, as {obstacle}"
        interpreted = route.name == TRITON and device.type != "cuda"
        found.append(OpRoute(case.op, route.name, "interpreted " * interpreted + route.description, why))
    return found


def routes_are_tuned(device: torch.device) -> bool | None:
    """None without a GPU. A ranking of one route comes from a file of version 1, which noted only the winner."""
    gpu = target_of(device).gpu
    if gpu is None:
        return None
    return any(len(each.fastest_first) + len(each.rejected) > 1 for each in tuning_file.saved(gpu).routes.values())


def extras() -> dict[str, str | None]:
    """The version of the package that each extra installs."""
    return {
        extra: next((f"{package} {found.version}" for found in metadata.distributions(name=package)), None)
        for package, extra in _EXTRAS.items()
    }
