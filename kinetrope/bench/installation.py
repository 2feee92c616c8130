"""What is installed, and what each op would run on."""

from dataclasses import dataclass
from importlib import metadata

import torch

from kinetrope.bench.cases import CASES, first_of_each_op
from kinetrope.bench.workloads.problem import Filler, route_of
from kinetrope.ops._routes import CPU, TRITON, TWIN

_EXTRAS = {"numba": "cpu", "av": "video", "transformers": "transformers", "diffusers": "diffusers"}


@dataclass(frozen=True)
class OpRoute:
    op: str
    runs: str
    why: str


def routes(device: torch.device) -> list[OpRoute]:
    """For the first case of each op."""
    kernel = "kernel" if device.type == "cuda" else "interpreted kernel"
    found = []
    for case in first_of_each_op(CASES):
        try:
            name, why, *_ = route_of(case.small.build(Filler(device, torch.bfloat16)))
        except (ImportError, ValueError) as error:  # a forced backend that cannot run
            found.append(OpRoute(case.op, "nothing", str(error)))
            continue
        runs = {TRITON: kernel, CPU: "CPU kernel", TWIN: "twin"}.get(name)
        found.append(OpRoute(case.op, runs, why) if runs else OpRoute(case.op, why, "it serves calls like this"))
    return found


def extras() -> dict[str, str | None]:
    """The version of the package that each extra installs."""
    return {
        extra: next((f"{package} {found.version}" for found in metadata.distributions(name=package)), None)
        for package, extra in _EXTRAS.items()
    }
