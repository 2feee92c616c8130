"""Cutting a launch's work into programs.

Its tile is the winner that `kinetrope tune` saved for this card, or else the kernel's built-in one. Nothing is tuned at
run time: a first call only compiles.

A GPU runs a launch in *waves*, each of as many programs as fit on its SMs at once. Tiles of attention's queries that
fill whole waves run as they are. The others have their keys split among several programs, which a second launch merges.
"""

import warnings
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

import torch

from kinetrope.runtime import tuning_file
from kinetrope.runtime.context import hooked
from kinetrope.runtime.targets import INTERPRETER, Target

VECTOR = 8  # 16-bit elements in one 128-bit access

Tile = Any  # a named tuple of sizes, of its kernel's own kind
GOOD_FILL = 0.9  # beyond it, a merge costs about what it gains


class RowTile(NamedTuple):
    """The size of a program that streams rows through registers."""

    warps: int
    vectors: int  # 128-bit accesses per thread and tensor: the loads in flight, paid for in registers

    def elements(self, target: Target) -> int:
        return self.warps * target.warp_size * self.vectors * VECTOR


class ProductTile(NamedTuple):
    rows: int
    band: int  # of outputs
    depth: int  # the inputs of one step
    warps: int
    stages: int


class TileChoice(NamedTuple):
    """The event of choosing the tile for one key of the tuning file."""

    key: str
    tiles: list[Tile]  # the built-in one first


def choose_tile(key: str, target: Target, builtin: Tile, others: Iterable[Tile]) -> Tile:
    choice = TileChoice(key, list(dict.fromkeys([builtin, *others])))
    if target.gpu is not None:
        saved = tuning_file.saved(target.gpu).tiles.get(key, builtin._asdict())
        for tile in choice.tiles:
            if tile._asdict() == saved:
                return hooked(choice, tile)
        path = tuning_file.path_for(target.gpu)
        warnings.warn(f"{path} has an unusable tile for {key}, so the built-in one is used", stacklevel=1)
    return hooked(choice, builtin)


def builtin_row_tile(target: Target, vectors: int) -> RowTile:
    # The interpreter pays per operation, hardly per element.
    return RowTile(256, 1) if target is INTERPRETER else RowTile(4, vectors)


def row_tile(kernel: str, target: Target, dtype: torch.dtype, variant: str, vectors: int = 4) -> RowTile:
    key = f"{kernel}/{8 * dtype.itemsize}-bit/{variant}".lower()
    others = (RowTile(*sizes) for sizes in product((2, 4, 8), (1, 2, 4, 8)))
    return choose_tile(key, target, builtin_row_tile(target, vectors), others)


def fit(block: int, length: int, target: Target, least: int = 1) -> int:
    """Shrink a block to a short input where that is free. On a GPU it would cost a compilation per length."""
    return min(block, max(least, power_of_2_above(length))) if target is INTERPRETER else block


class KeySplit(NamedTuple):
    """Each sample is split alike, so that its bits do not depend on its place in the batch."""

    whole: int  # how many of a sample's tiles come first, unsplit
    others: int
    splits: int  # the programs for each of the others


def wave_fill(whole: int, others: int, splits: int, places: int) -> float:
    """The share of `places` that is busy until the last program ends, if all tiles have the same work."""
    waves = ceil_div(whole, places)
    later = max(others - (waves * places - whole), 0)  # the first of the others run beside the last whole ones
    return (whole + others) / (places * (waves + ceil_div(later * splits, places) / splits))


def choose_split(samples: int, tiles: int, most_splits: int, places: int) -> KeySplit:
    """The fewest splits that fill the waves well, or else those that fill them best. `tiles` are one sample's."""
    total, best = samples * tiles, KeySplit(tiles, 0, 1)
    if total == 0:
        return best
    whole, best_fill = total // places * places // samples, wave_fill(total, 0, 1, places)
    others = total - samples * whole
    for waves in range(1, 9):
        if best_fill >= GOOD_FILL:
            break
        splits = max(min(waves * places // others, most_splits), 1)
        if (fill := wave_fill(samples * whole, others, splits, places)) > 1.05 * best_fill:
            best, best_fill = KeySplit(whole, tiles - whole, splits), fill
    return best


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_2_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_2_below(n: int) -> int:
    """The greatest power of two that is at most n, or 1."""
    return 1 << max(n.bit_length() - 1, 0)
