"""Asking the ops which routes they take for a problem, and which others they could."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

import kinetrope
from kinetrope.runtime import Plan, Routing, target_of, tuning_file
from kinetrope.runtime.context import CPU, CPU_DECODE, HOPPER, TRITON, TWIN, current_target, watching
from kinetrope.runtime.routes import Chosen, default
from kinetrope.verify.cases import CASES, first_of_each_op
from kinetrope.verify.problem import Filler, Problem


@dataclass(frozen=True)
class Survey:
    """Of one distinct call."""

    chosen: Chosen
    default: str  # the route that it takes where nothing has been measured
    obstacles: dict[str, str | None]  # for each of the op's routes, with None for those that serve
    key: str | None  # under which they are ranked, if they are
    rejections: dict[str, str]

    @property
    def gpu_routes(self) -> list[str]:
        """The routes that serve it and might be fastest on a GPU."""
        return [name for name, why in self.obstacles.items() if why is None and name not in (TWIN, CPU, CPU_DECODE)]


def survey(problem: Problem, *, run: bool = False, gradients: bool = False) -> list[Survey]:
    """Unless told to `run`, the ops return empty tensors, which suits a problem of one call."""
    found = []

    def note(routing: Routing, plan: Plan) -> Plan:
        op, request, chosen = routing
        obstacles = {route.name: obstacle.why if (obstacle := route.obstacle(request)) else None for route in op.routes}
        key = op.ranking_key and op.ranking_key(request, current_target(request.x.device).processors)
        rejections = tuning_file.rejections(request.x.device, key) if key else {}
        found.append(Survey(chosen, default(op.routes, request).route.name, obstacles, key, rejections))
        return plan if run else op.fake

    with watching(Routing, note), torch.set_grad_enabled(gradients):
        problem.op(*(x.detach().requires_grad_() if gradients else x for x in problem.inputs))
    return found


def serves(route: str, problem: Problem) -> bool:
    with kinetrope.backend("auto"):
        return survey(problem)[0].obstacles.get(route, "the op has no such route") is None


def other_routes(calls: list[Survey]) -> list[str]:
    """Those that would change how some call runs, and serve every call whose op has them."""
    names = dict.fromkeys(name for call in calls for name in call.gpu_routes if name != call.chosen.route.name)
    return [name for name in names if all(call.obstacles.get(name) is None for call in calls)]


def why_rejected(route: str, calls: list[Survey]) -> str | None:
    """What `tune` found wrong with a route of these calls. It may hang or spoil the process, so it is not run again."""
    why = next((call.rejections[route] for call in calls if route in call.rejections), None)
    return why and f"`kinetrope tune --routes` rejected it ({why}), and --force tries it again"


def routes(device: torch.device) -> list[dict[str, Any]]:
    """The rows of `info`, for the first case of each op. Where the route depends on the size, that is the real one."""
    found: list[dict[str, Any]] = []
    for case in first_of_each_op(CASES):
        try:
            call = survey(case.small.build(Filler(device, torch.bfloat16)))[0]
            if call.key is not None and device.type == "cuda":
                with suppress(torch.OutOfMemoryError):
                    call = survey(case.real.build(Filler(device, torch.bfloat16)))[0]
        except (ImportError, ValueError) as error:  # a forced backend that cannot run
            found.append({"op": case.op, "route": None, "runs": "nothing", "why": str(error)})
            continue
        (route, why), is_hopper = call.chosen, target_of(device).name == "sm_90"
        if is_hopper and (obstacle := call.obstacles.get(HOPPER)):
            why += f"; not hopper, as {obstacle}"
        runs = "interpreted " * (route.name == TRITON and device.type != "cuda") + route.description
        found.append({"op": case.op, "route": route.name, "runs": runs, "why": why})
    return found


def routes_are_tuned(device: torch.device) -> bool | None:
    """None without a GPU. A ranking of one route comes from a file of version 1, which noted only the winner."""
    gpu = target_of(device).gpu
    if gpu is None:
        return None
    return any(len(each.fastest_first) + len(each.rejected) > 1 for each in tuning_file.saved(gpu).routes.values())
