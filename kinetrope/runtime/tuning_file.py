"""The file of what `kinetrope tune` measured on one kind of card, and the order of routes that it gives.

A *key* names a kind of call.
"""

import json
import os
import re
import warnings
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kinetrope import _torch
from kinetrope._files import to_json, write_atomically
from kinetrope.runtime.context import current_target
from kinetrope.runtime.targets import Target

_FORMAT, _VERSION = "kinetrope-tuning", 2
_LARGEST_FILE = 2**20
# By architecture and key, for cards that have no tuning file. An entry is copied from the file that
# `kinetrope tune --routes` wrote on a real card, which is kept in `results/`. No card has given one yet.
SHIPPED: dict[str, dict[str, tuple[str, ...]]] = {}


class Ranking(NamedTuple):
    """Of the routes that serve one kind of call."""

    fastest_first: tuple[str, ...]  # those that gave the right results
    rejected: dict[str, str]  # the others, and why


class Tuning(NamedTuple):
    tiles: dict[str, Any]  # by key, as are the rankings
    routes: dict[str, Ranking]


def path_for(gpu: str) -> Path:
    """One file for each kind of card, since machines often share a home folder."""
    folder = os.environ.get("KINETROPE_TUNING") or "~/.config/kinetrope/tuning"
    return Path(os.path.expanduser(folder)) / f"{re.sub('[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


def saved(gpu: str) -> Tuning:
    """A damaged or foreign file gives a warning, and counts as empty."""
    return _read(path_for(gpu), gpu)


def save(gpu: str, new: Tuning) -> None:
    """Add to what the file holds by now."""
    _read.cache_clear()
    old = saved(gpu)
    routes = {key: ranking._asdict() for key, ranking in (old.routes | new.routes).items()}
    content = {"format": _FORMAT, "version": _VERSION, **_machine(gpu), "tiles": old.tiles | new.tiles}
    write_atomically(path_for(gpu), to_json(content | {"routes": routes}).encode())
    _read.cache_clear()


@cache
def _read(path: Path, gpu: str) -> Tuning:
    try:
        with path.open("rb") as file:
            return _decode(json.loads(file.read(_LARGEST_FILE)), gpu)
    except FileNotFoundError:
        return Tuning({}, {})
    except (OSError, ValueError, RecursionError, ImportError) as error:
        cause = str(error)
    except (KeyError, TypeError, AttributeError):
        cause = "it is not a tuning file"
    warnings.warn(
        f"ignoring {path}: {cause}. The built-in tiles and routes are used until `kinetrope tune` replaces it",
        stacklevel=2,
    )
    return Tuning({}, {})


def _decode(content: Any, gpu: str) -> Tuning:
    for name, expected in {"format": _FORMAT, **_machine(gpu)}.items():
        if content[name] != expected:
            raise ValueError(f"its {name} is {content[name]!r}, not {expected!r}")
    tiles = dict(content["tiles"].items())
    if content["version"] == 1:
        return _from_version_1(tiles)
    if content["version"] != _VERSION:
        raise ValueError(f"its version is {content['version']!r}, and this release reads 1 and {_VERSION}")
    routes = {key: _ranking(**entry) for key, entry in content["routes"].items()}
    return Tuning(tiles, routes)


def _ranking(fastest_first: Any, rejected: Any) -> Ranking:
    if not isinstance(fastest_first, list) or not all(isinstance(name, str) for name in fastest_first):
        raise ValueError(f"fastest_first must be a list of routes, got {fastest_first!r:.80}")
    return Ranking(tuple(fastest_first), {name: str(why) for name, why in rejected.items()})


def _from_version_1(tiles: dict[str, Any]) -> Tuning:
    """It kept the winning route among the tiles, and its name for `varlen` was "torch"."""
    winners = {key: tiles.pop(key)["route"] for key in list(tiles) if key.endswith("/route")}
    routes = {
        key.removesuffix("/route"): _ranking(["varlen" if name == "torch" else name], {})
        for key, name in winners.items()
    }
    return Tuning(tiles, routes)


def _machine(gpu: str) -> dict[str, str]:
    # Another compiler gives the same tile other registers and other shared memory.
    return {"gpu": gpu, "triton": ".".join(import_module("triton").__version__.split(".")[:2])}


def _rankings(target: Target) -> dict[str, tuple[str, ...]]:
    if target.gpu is None:
        return {}
    measured = saved(target.gpu).routes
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
    measured = {} if gpu is None else saved(gpu).routes
    of_this_op = [ranking for other, ranking in measured.items() if other.partition("/")[0] == op]
    return {route: why for ranking in of_this_op for route, why in ranking.rejected.items()}


@_torch.untraced
def rejected(device: torch.device, key: str) -> tuple[str, ...]:
    return tuple(rejections(device, key))
