"""Which of an op's routes was measured to be fastest, on this card, for calls of one kind. A *key* names the kind."""

import torch

from kinetrope import _torch
from kinetrope.runtime import tuning_file
from kinetrope.runtime.context import current_target
from kinetrope.runtime.targets import Target

# By architecture and key, for cards that have no tuning file. An entry is copied from the file that
# `kinetrope tune --routes` wrote on a real card, which is kept in `results/`. No card has given one yet.
SHIPPED: dict[str, dict[str, tuple[str, ...]]] = {}


def _rankings(target: Target) -> dict[str, tuple[str, ...]]:
    if target.gpu is None:
        return {}
    measured = tuning_file.saved(target.gpu).routes
    return SHIPPED.get(target.name, {}) | {key: ranking.fastest_first for key, ranking in measured.items()}


@_torch.untraced
def ranked_processors(device: torch.device) -> int:
    """The card's processors, or 0 if it has no rankings. Then no key is made, and torch.compile guards on none."""
    target = current_target(device)
    return target.processors if _rankings(target) else 0


@_torch.untraced
def fastest_first(device: torch.device, key: str) -> tuple[str, ...]:
    return _rankings(current_target(device)).get(key, ())


def rejections(device: torch.device, key: str) -> dict[str, str]:
    """The routes that failed any kind of call of this key's op, and why. A race can pass one check by luck."""
    gpu, op = current_target(device).gpu, key.partition("/")[0]
    measured = {} if gpu is None else tuning_file.saved(gpu).routes
    of_this_op = [ranking for other, ranking in measured.items() if other.partition("/")[0] == op]
    return {route: why for ranking in of_this_op for route, why in ranking.rejected.items()}


@_torch.untraced
def rejected(device: torch.device, key: str) -> tuple[str, ...]:
    return tuple(rejections(device, key))


def is_decoding(key: str) -> bool:
    """Such calls are short and often eager, so the host may set their pace."""
    return any(part.endswith("few") for part in key.split("/"))
