"""The order in which the Hopper kernel takes its tiles of keys. It is plain Triton, so the interpreter can run it.

Keys lie in *runs* of neighbouring rows: a ring's sinks if they have queries of their own, the ring's two other runs,
and last the call's own keys. What a run has beyond its whole tiles is a *ragged* tile. All ragged tiles come first,
which leaves the main loop with no mask.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels.attention.keys import Past, Sequence, share


class Walk(NamedTuple):
    starts: tl.tuple  # each run's first row
    lengths: tl.tuple
    first: tl.tensor  # this program's tiles
    end: tl.tensor


class Steps(NamedTuple):
    """What the softmax must know of a program's tiles, counted from its first, in as few registers as will hold it."""

    count: tl.tensor
    empty: tl.tensor  # a byte for each ragged tile, lowest first: its empty places
    starts_on_sinks: tl.tensor
    sinks_end: tl.tensor  # the whole tiles before this one are sinks


@triton.jit
def plan_walk(sequence: Sequence, past: Past, split: tl.tuple, SINKS_APART: tl.constexpr, KEYS: tl.constexpr) -> Walk:
    starts: tl.tuple = (tl.cast(sequence.first_key, tl.int32),)
    lengths: tl.tuple = (tl.cast(sequence.keys, tl.int32),)
    if past is not None:
        starts = (past.apart, past.high_start.to(tl.int32)) + starts
        lengths = (past.low - past.apart, past.high) + lengths
        if SINKS_APART:
            starts, lengths = (tl.cast(0, tl.int32),) + starts, (past.apart,) + lengths
    tiles = tl.cast(0, tl.int32)
    for run in tl.static_range(len(lengths)):
        tiles += lengths[run] // KEYS + (lengths[run] % KEYS != 0).to(tl.int32)
    first, end = share(tiles, split)
    return Walk(starts, lengths, first, end)


@triton.jit
def locate(walk: Walk, tile: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """A tile's run, the row of its first key, and how many places before that key are empty."""
    found, row, empty = tl.cast(0, tl.int32), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    for run in tl.static_range(len(walk.lengths)):
        rest = walk.lengths[run] % KEYS
        hit = (rest != 0) & (tile == 0)
        found, empty = tl.where(hit, run, found), tl.where(hit, KEYS - rest, empty)
        row = tl.where(hit, walk.starts[run] + walk.lengths[run] - rest, row)
        tile -= (rest != 0).to(tl.int32)
    for run in tl.static_range(len(walk.lengths)):
        hit = (tile >= 0) & (tile < walk.lengths[run] // KEYS)
        found, row = tl.where(hit, run, found), tl.where(hit, walk.starts[run] + tile * KEYS, row)
        tile -= walk.lengths[run] // KEYS
    return found, row, empty


@triton.jit
def count_steps(walk: Walk, KEYS: tl.constexpr) -> Steps:
    """It takes the first run for the sinks."""
    empty, step = tl.cast(0, tl.int32), -walk.first
    for run in tl.static_range(len(walk.lengths)):
        rest = walk.lengths[run] % KEYS
        is_mine = (rest != 0) & (step >= 0) & (step < walk.end - walk.first)
        empty |= tl.where(is_mine, KEYS - rest, 0) << 8 * tl.maximum(step, 0)
        step += (rest != 0).to(tl.int32)
    return Steps(walk.end - walk.first, empty, locate(walk, walk.first, KEYS)[0] == 0, step + walk.lengths[0] // KEYS)
