"""Choosing a launch's tile: the winner that `kinetrope tune` saved for this card, or else the built-in one."""

import json
import os
import re
import warnings
from functools import cache
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any, TypeVar, cast

import torch

from kinetrope.kernels.runtime.calls import AttentionCall
from kinetrope.kernels.runtime.launch import active
from kinetrope.kernels.runtime.targets import Target
from kinetrope.kernels.runtime.tiles import (
    FEW_QUERIES,
    FEW_ROWS,
    AttentionTile,
    ProductTile,
    RouteChoice,
    RowTile,
    builtin_attention_tile,
    builtin_product_tile,
    builtin_quantized_tile,
    builtin_row_tile,
    ceil_div,
)

_FORMAT, _VERSION = "kinetrope-tuning", 1
_LARGEST_FILE = 2**20

_ROW_CANDIDATES = [RowTile(*sizes) for sizes in product((2, 4, 8), (1, 2, 4, 8))]
_ATTENTION_CANDIDATES = [
    AttentionTile(queries, keys, warps, stages, waves)
    for (queries, warps), keys, stages, waves in product(
        ((64, 4), (128, 4), (128, 8)), (32, 64, 128), (1, 2, 3), (1, 2)
    )
]

SomeTile = TypeVar("SomeTile", RowTile, AttentionTile, ProductTile, RouteChoice)


def row_tile(kernel: str, target: Target, dtype: torch.dtype, variant: str) -> RowTile:
    key = f"{kernel}/{8 * dtype.itemsize}-bit/{variant}".lower()
    return _choose(key, target, builtin_row_tile(kernel, target), _ROW_CANDIDATES)


def attention_tile(call: AttentionCall, target: Target) -> AttentionTile:
    dtype, head_dim = call.q.dtype, call.q.shape[-1]
    builtin = builtin_attention_tile(target, dtype, head_dim, _queries_of_a_key_head(call))
    if dtype is torch.float32:
        return builtin
    row_bytes = 2 * 16 * ceil_div(head_dim, 16)
    candidates = [
        tile
        for tile in _ATTENTION_CANDIDATES
        if (tile.queries + 2 * tile.stages * tile.keys) * row_bytes <= target.shared_bytes
        and (tile.stages > 1 or builtin.stages == 1)
    ]
    return _choose(_attention_key(call, target), target, builtin, [*candidates, builtin._replace(waves=1)])


def attention_route(call: AttentionCall, target: Target, libraries: list[str]) -> str:
    """ "triton", or the one of these libraries that was measured to be faster."""
    others = [RouteChoice(name) for name in libraries]
    return _choose(f"{_attention_key(call, target)}/route", target, RouteChoice("triton"), others).route


def _queries_of_a_key_head(call: AttentionCall) -> int:
    return call.longest[0] * (call.q.shape[-2] // call.k.shape[-2])


def _attention_key(call: AttentionCall, target: Target) -> str:
    load = "some" if call.q.shape[:-1].numel() < FEW_QUERIES * target.processors // 2 else "many"
    load = "few" if _queries_of_a_key_head(call) <= FEW_QUERIES else load
    return f"{call.kind}-attention/{_name_of(call.storage)}/{call.q.shape[-1]}-{load}"


def _name_of(eight_bits: torch.dtype | None) -> str:
    return {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}.get(eight_bits or torch.bfloat16, "16-bit")


def product_tile(target: Target, dtype: torch.dtype, weights: torch.dtype, rows: int) -> ProductTile:
    """`rows` is a group's mean."""
    builtin = builtin_product_tile(target, dtype, rows)
    if dtype is torch.float32:
        return builtin
    candidates = [
        ProductTile(builtin.rows, band, depth, 4, stages)
        for band, depth, stages in product((64, 128), (64, 128), (2, 3, 4))
        if 2 * stages * (builtin.rows + band) * depth <= target.shared_bytes
    ]
    return _choose(f"grouped/{_name_of(weights)}/{'few' if rows < FEW_ROWS else 'many'}", target, builtin, candidates)


def quantized_tile(target: Target, dtype: torch.dtype, rows: int, outputs: int) -> ProductTile:
    builtin = builtin_quantized_tile(target, rows, outputs)
    candidates = [
        ProductTile(height, band, depth, warps, stages)
        for (height, band, warps), depth, stages in product(
            ((64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 128, 8), (128, 256, 8)), (64, 128), (2, 3, 4)
        )
        if stages * (height + band) * depth <= target.shared_bytes
    ]
    load = "many" if builtin.rows > 64 else "some"
    return _choose(f"quantized-linear/{_name_of(dtype)}/{load}", target, builtin, candidates)


def _choose(key: str, target: Target, builtin: SomeTile, others: list[SomeTile]) -> SomeTile:
    candidates: list[Any] = [builtin, *dict.fromkeys(tile for tile in others if tile != builtin)]
    if active.scope.tiles is not None and (chosen := active.scope.tiles(key, candidates)) is not None:
        return cast(SomeTile, chosen)
    if target.gpu is None:
        return builtin
    path = path_for(target.gpu)
    saved = saved_tiles(path, target.gpu).get(key, builtin._asdict())
    for tile in candidates:
        if tile._asdict() == saved:
            return tile
    if not isinstance(builtin, RouteChoice):  # a library serves only some of a key's calls
        warnings.warn(f"{path} has an unusable tile for {key}, so the built-in one is used", stacklevel=2)
    return builtin


def path_for(gpu: str) -> Path:
    """One file for each kind of card, since machines often share a home folder."""
    folder = os.environ.get("KINETROPE_TUNING") or "~/.config/kinetrope/tuning"
    return Path(os.path.expanduser(folder)) / f"{re.sub('[^a-z0-9]+', '-', gpu.lower()).strip('-')}.json"


@cache
def saved_tiles(path: Path, gpu: str) -> dict[str, Any]:
    """The tiles in a tuning file, by key. A damaged or foreign file gives a warning and none."""
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_LARGEST_FILE))
        for name, expected in _heading(gpu).items():
            if content[name] != expected:
                raise ValueError(f"its {name} is {content[name]!r}, not {expected!r}")
        return dict(content["tiles"].items())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    except (KeyError, TypeError, AttributeError):
        cause = "it is not a tuning file"
    warnings.warn(
        f"ignoring {path}: {cause}. The built-in tiles are used until `kinetrope tune` replaces it", stacklevel=2
    )
    return {}


def file_content(gpu: str, tiles: dict[str, Any]) -> dict[str, Any]:
    return {**_heading(gpu), "tiles": tiles}


def _heading(gpu: str) -> dict[str, Any]:
    # Another compiler gives the same tile other registers and other shared memory.
    triton = ".".join(import_module("triton").__version__.split(".")[:2])
    return {"format": _FORMAT, "version": _VERSION, "gpu": gpu, "triton": triton}
