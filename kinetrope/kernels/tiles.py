"""Tile sizes per architecture. Nothing is tuned at run time: a first call only compiles."""

from typing import NamedTuple

import torch

from kinetrope.kernels.targets import INTERPRETER, Target

VECTOR = 8  # 16-bit elements in one 128-bit access


class RowTile(NamedTuple):
    """The size of a program that streams rows through registers."""

    warps: int
    vectors: int  # 128-bit accesses per thread and tensor: the loads in flight, paid for in registers

    def elements(self, target: Target) -> int:
        return self.warps * target.warp_size * self.vectors * VECTOR


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    waves: int = 1  # keys are split until there are this many programs per processor


_ROW_TILES = {
    "rope": RowTile(4, 2),
    "rope_backward": RowTile(4, 1),
    "adaln": RowTile(4, 4),
    "adaln_backward": RowTile(4, 3),
    "ring_append": RowTile(4, 2),
    "shuffle": RowTile(4, 4),
}

# By the largest head size served: (many queries, few queries), for 16-bit inputs.
_ATTENTION_TILES = {
    "sm_80": {
        64: (AttentionTile(128, 64, 8, 3), AttentionTile(64, 64, 4, 3)),
        128: (AttentionTile(128, 64, 8, 3), AttentionTile(64, 32, 4, 3)),
        256: (AttentionTile(64, 32, 8, 2), AttentionTile(32, 32, 4, 2)),
    },
    "sm_89": {
        64: (AttentionTile(128, 64, 8, 3), AttentionTile(64, 64, 4, 3)),
        128: (AttentionTile(128, 32, 8, 3), AttentionTile(64, 32, 4, 3)),
        256: (AttentionTile(64, 32, 8, 2), AttentionTile(32, 32, 4, 2)),
    },
    # wgmma needs 64 rows per group of 4 warps.
    "sm_90": {
        64: (AttentionTile(128, 64, 8, 3), AttentionTile(64, 64, 4, 3)),
        128: (AttentionTile(128, 64, 8, 3), AttentionTile(64, 64, 4, 3)),
        256: (AttentionTile(128, 32, 8, 2), AttentionTile(64, 32, 4, 2)),
    },
    "gfx942": {
        64: (AttentionTile(128, 64, 4, 1), AttentionTile(64, 64, 4, 1)),
        128: (AttentionTile(128, 64, 4, 1), AttentionTile(64, 64, 4, 1)),
        256: (AttentionTile(64, 32, 4, 1), AttentionTile(32, 32, 4, 1)),
    },
}
_ATTENTION_TILES["sm_100"] = _ATTENTION_TILES["sm_90"]
_ATTENTION_TILES["sm_120"] = _ATTENTION_TILES["sm_89"]

FEW_QUERIES = 128


def row_tile(kernel: str, target: Target) -> RowTile:
    # The interpreter pays per operation, hardly per element.
    return RowTile(256, 1) if target is INTERPRETER else _ROW_TILES[kernel]


def attention_tile(target: Target, dtype: torch.dtype, head_dim: int, queries: int) -> AttentionTile:
    """`queries` counts the rows that share a key head: tokens times the group size."""
    if target is INTERPRETER:
        return AttentionTile(fit(512, queries, target, least=16), 256, 4, 1)
    if dtype is torch.float32:
        # Twice the bytes, and without TF32 the products run on the FMA units out of registers.
        return AttentionTile(32, 32 if head_dim <= 64 else 16, 4, 1 if target.name == "gfx942" else 2)
    table = _ATTENTION_TILES[target.name]
    many, few = table[min(size for size in table if size >= head_dim)]
    return few if queries <= FEW_QUERIES else many


def fit(block: int, length: int, target: Target, least: int = 1) -> int:
    """Shrink a block to a short input where that is free. On a GPU it would cost a compilation per length."""
    return min(block, max(least, power_of_2_above(length))) if target is INTERPRETER else block


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def power_of_2_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def power_of_2_below(n: int) -> int:
    """The greatest power of two that is at most n, or 1."""
    return 1 << max(n.bit_length() - 1, 0)
