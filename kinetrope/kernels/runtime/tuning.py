"""Choosing a launch's tile: the winner that `kinetrope tune` saved for this card, or else the built-in one."""

import warnings
from itertools import product
from typing import Any, TypeVar, cast

import torch

from kinetrope.kernels.runtime import tuning_file
from kinetrope.kernels.runtime.calls import AttentionCall
from kinetrope.kernels.runtime.launch import active
from kinetrope.kernels.runtime.rankings import attention_load, bits_of
from kinetrope.kernels.runtime.targets import Target
from kinetrope.kernels.runtime.tiles import (
    FEW_ROWS,
    HOPPER_TILES,
    AttentionTile,
    HopperTile,
    ProductTile,
    RowTile,
    builtin_attention_tile,
    builtin_product_tile,
    builtin_quantized_tile,
    builtin_row_tile,
    ceil_div,
)

_ROW_CANDIDATES = [RowTile(*sizes) for sizes in product((2, 4, 8), (1, 2, 4, 8))]
_ATTENTION_CANDIDATES = [
    AttentionTile(queries, keys, warps, stages, waves)
    for (queries, warps), keys, stages, waves in product(
        ((64, 4), (128, 4), (128, 8)), (32, 64, 128), (1, 2, 3), (1, 2)
    )
]

SomeTile = TypeVar("SomeTile", RowTile, AttentionTile, HopperTile, ProductTile)


def row_tile(kernel: str, target: Target, dtype: torch.dtype, variant: str) -> RowTile:
    key = f"{kernel}/{8 * dtype.itemsize}-bit/{variant}".lower()
    return _choose(key, target, builtin_row_tile(kernel, target), _ROW_CANDIDATES)


def attention_tile(call: AttentionCall, target: Target) -> AttentionTile:
    dtype, head_dim = call.q.dtype, call.q.shape[-1]
    builtin = builtin_attention_tile(target, dtype, head_dim, call.queries_of_a_key_head)
    if dtype is torch.float32:
        return builtin
    row_bytes = 2 * 16 * ceil_div(head_dim, 16)
    candidates = [
        tile
        for tile in _ATTENTION_CANDIDATES
        if (tile.queries + 2 * tile.stages * tile.keys) * row_bytes <= target.shared_bytes
        and (tile.stages > 1 or builtin.stages == 1)
    ]
    return _choose(attention_load(call, target.processors), target, builtin, [*candidates, builtin._replace(waves=1)])


def hopper_tile(call: AttentionCall, target: Target) -> HopperTile:
    head_dim = call.q.shape[-1]
    builtin = HOPPER_TILES[head_dim]
    tile_bytes, query_tiles = 2 * 128 * 16 * ceil_div(head_dim, 16), 1 if call.sink_q is None else 2
    candidates = [
        HopperTile(stages, take_turns, overlap, emulated)
        for stages in (builtin.stages, builtin.stages + 1)
        for take_turns, overlap in product((True, False), repeat=2)
        for emulated in ((0, 2) if head_dim < 128 else (0,))
        if (2 * stages + query_tiles) * tile_bytes < target.shared_bytes
    ]
    key = f"hopper-{attention_load(call, target.processors)}{'/sink-q' * (query_tiles > 1)}"
    return _choose(key, target, builtin, candidates)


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
    return _choose(f"grouped/{bits_of(weights)}/{'few' if rows < FEW_ROWS else 'many'}", target, builtin, candidates)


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
    return _choose(f"quantized-linear/{bits_of(dtype)}/{load}", target, builtin, candidates)


def _choose(key: str, target: Target, builtin: SomeTile, others: list[SomeTile]) -> SomeTile:
    candidates: list[Any] = [builtin, *dict.fromkeys(tile for tile in others if tile != builtin)]
    if active.scope.tiles is not None and (chosen := active.scope.tiles(key, candidates)) is not None:
        return cast(SomeTile, chosen)
    if target.gpu is None:
        return builtin
    saved = tuning_file.saved(target.gpu).tiles.get(key, builtin._asdict())
    for tile in candidates:
        if tile._asdict() == saved:
            return tile
    path = tuning_file.path_for(target.gpu)
    warnings.warn(f"{path} has an unusable tile for {key}, so the built-in one is used", stacklevel=2)
    return builtin
