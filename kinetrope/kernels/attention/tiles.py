"""Attention's tiles for each architecture, and the keys under which `tune` saves better ones."""

from itertools import product
from operator import index
from typing import NamedTuple

import torch

from kinetrope.kernels.attention.call import KEYS_OF_A_SCALE, AttentionCall, PackedCall
from kinetrope.kernels.quantize.call import bits_of
from kinetrope.runtime import INTERPRETER, Target, ceil_div, choose_tile, fit


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    waves: int = 1  # the programs that run at once on one processor


class HopperTile(NamedTuple):
    """How the Hopper kernel schedules its tiles, which are always 128 queries by 128 keys."""

    stages: int  # the tiles of keys, and of values, that shared memory holds
    take_turns: bool = True  # on the tensor cores, between its two warpgroups
    overlap: bool = True  # a warpgroup's softmax with its own product with v
    emulated: int = 0  # how many of every 8 exponentials are a polynomial


# By the largest head size served: the tiles for many queries and for few, with 16-bit inputs. At head sizes 72 and 80
# a tile has at least 16 keys for each warp, or the 16-channel piece would be read 64 bits at a time. Without wgmma,
# a tile with fewer queries than channels is reduced across its warps, in 64 shuffles and not 8.
_BUILTIN = {
    "sm_80": {
        64: ((128, 64, 8, 3), (64, 64, 4, 3)),
        80: ((64, 64, 4, 3), (64, 64, 4, 3)),
        128: ((128, 64, 8, 3), (128, 32, 8, 3)),
        256: ((64, 32, 8, 2), (32, 32, 4, 2)),
    },
    # wgmma needs 64 rows for each 4 warps. Small heads are bound by the softmax's instructions, and 128 keys at a
    # time take a fifth fewer of those than 64.
    "sm_90": {
        96: ((128, 128, 8, 3), (64, 64, 4, 3)),
        128: ((128, 64, 8, 3), (64, 64, 4, 3)),
        256: ((128, 32, 8, 2), (64, 32, 4, 2)),
    },
    "gfx942": {128: ((128, 64, 4, 1), (64, 64, 4, 1)), 256: ((64, 32, 4, 1), (32, 32, 4, 1))},
}
_BUILTIN["sm_89"] = _BUILTIN["sm_80"] | {96: ((128, 64, 8, 3), (64, 32, 4, 3)), 128: ((128, 32, 8, 3), (128, 32, 8, 3))}
_BUILTIN["sm_100"] = _BUILTIN["sm_80"] | {256: _BUILTIN["sm_90"][256]}
_BUILTIN["sm_120"] = _BUILTIN["sm_89"]


# By head size. The stages fill about 128 KiB.
HOPPER_TILES = {64: HopperTile(4), 72: HopperTile(3), 80: HopperTile(3), 96: HopperTile(3), 128: HopperTile(2)}

_SHAPES = product(((64, 4), (128, 4), (128, 8)), (32, 64, 128), (1, 2, 3), (1, 2))
_TUNED = [AttentionTile(queries, keys, warps, stages, waves) for (queries, warps), keys, stages, waves in _SHAPES]

FEW_QUERIES = 128


def attention_load(call: AttentionCall, processors: int) -> str:
    """The part of a key that tiles have too."""
    q = call.q
    if call.queries_of_a_key_head <= FEW_QUERIES:
        load = "few"
    else:
        load = "some" if q.numel() < FEW_QUERIES * processors // 2 * q.shape[-1] else "many"
    return f"{call.kind}-attention/{bits_of(call.storage)}/{index(q.shape[-1])}-{load}"


def attention_tile(call: AttentionCall, target: Target) -> AttentionTile:
    dtype, head_dim = call.v.dtype, call.q.shape[-1]
    builtin = _builtin_tile(target, dtype, head_dim, call.queries_of_a_key_head)
    if dtype is torch.float32:
        return builtin
    row_bytes = 2 * 16 * ceil_div(head_dim, 16)
    fitting = (x for x in _TUNED if (x.queries + 2 * x.stages * x.keys) * row_bytes <= target.shared_bytes)
    others = [tile for tile in fitting if tile.stages > 1 or builtin.stages == 1]
    return choose_tile(attention_load(call, target.processors), target, builtin, [*others, builtin._replace(waves=1)])


def hopper_tile(call: AttentionCall, target: Target) -> HopperTile:
    head_dim = call.q.shape[-1]
    builtin = HopperTile(4) if isinstance(call, PackedCall) else HOPPER_TILES[head_dim]
    tile_bytes, query_tiles = call.k.itemsize * 128 * 16 * ceil_div(head_dim, 16), 1 if call.sink_q is None else 2
    others = [
        HopperTile(stages, take_turns, overlap, emulated)
        for stages in (builtin.stages, builtin.stages + 1)
        for take_turns, overlap in product((True, False), repeat=2)
        for emulated in ((0, 2) if head_dim < 128 else (0,))
        if (2 * stages + query_tiles) * tile_bytes < target.shared_bytes
    ]
    key = f"hopper-{attention_load(call, target.processors)}{'/sink-q' * (query_tiles > 1)}"
    return choose_tile(key, target, builtin, others)


def _builtin_tile(target: Target, dtype: torch.dtype, head_dim: int, queries: int) -> AttentionTile:
    """`queries` counts the rows that share a key head: tokens times the group size."""
    if target is INTERPRETER:
        return AttentionTile(fit(512, queries, target, least=16), KEYS_OF_A_SCALE, 4, 1)
    if dtype is torch.float32:
        # Twice the bytes, and without TF32 the products run on the FMA units out of registers.
        return AttentionTile(32, 32 if head_dim <= 64 else 16, 4, 1 if target.name == "gfx942" else 2)
    table = _BUILTIN[target.name]
    many, few = table[min(size for size in table if size >= head_dim)]
    return AttentionTile(*(few if queries <= FEW_QUERIES else many))


def backward_tiles(target: Target, dtype: torch.dtype, head_dim: int) -> tuple[AttentionTile, AttentionTile]:
    """For the gradient of q, and for those of k and v. A program holds rows of one side, and steps over the other."""
    if target is INTERPRETER:
        held, step, warps = 128, 128, 4
    elif dtype is torch.float32 or head_dim > 128:
        held, step, warps = 32 if head_dim <= 128 or dtype is not torch.float32 else 16, 16, 4
    else:
        # Two accumulators of a head's width leave registers for few scores.
        warps = 8 if target.name == "sm_90" else 4
        held, step = 16 * warps, 64 if head_dim <= 64 else 32
    stages = 1 if target.name == "gfx942" or dtype is torch.float32 else 2
    return AttentionTile(held, step, warps, stages), AttentionTile(step, held, warps, stages)
