"""What is installed, and what each op would run on."""

from dataclasses import dataclass
from importlib import metadata

import torch

from kinetrope.bench.cases import CASES
from kinetrope.ops._backend import TRITON_INSTALLED, choice, explain

_EXTRAS = {"av": "video", "transformers": "transformers", "diffusers": "diffusers"}


@dataclass(frozen=True)
class Route:
    op: str
    runs: str
    why: str


def routes(device: torch.device) -> list[Route]:
    on_kernels, why = explain(device)
    runs = "twin" if not on_kernels else "kernel" if device.type == "cuda" else "interpreted kernel"
    if on_kernels and not TRITON_INSTALLED:
        runs, why = "nothing", f"{why}, but Triton is not installed: pip install triton"
    found = {case.op: Route(case.op, runs, why) for case in CASES}
    if on_kernels and choice.name == "auto":
        found["attention"] = Route("attention", "torch's SDPA", "auto takes our kernel only with causal_block")
    return list(found.values())


def extras() -> dict[str, str | None]:
    """The version of the package that each extra installs."""
    return {
        extra: next((f"{package} {found.version}" for found in metadata.distributions(name=package)), None)
        for package, extra in _EXTRAS.items()
    }
