"""Tile sizes per architecture. Nothing is tuned at run time: a first call only compiles."""

from typing import NamedTuple

import torch

from kinetrope.kernels.runtime.targets import INTERPRETER, Target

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
    waves: int = 1  # the programs that run at once on one processor


class HopperTile(NamedTuple):
    """How the Hopper kernel schedules its tiles, which are always 128 queries by 128 keys."""

    stages: int  # the tiles of keys, and of values, that shared memory holds
    take_turns: bool = True  # on the tensor cores, between its two warpgroups
    overlap: bool = True  # a warpgroup's softmax with its own product with v
    emulated: int = 0  # how many of every 8 exponentials are a polynomial


class ProductTile(NamedTuple):
    rows: int
    band: int  # of outputs
    depth: int  # the inputs of one step
    warps: int
    stages: int


Tile = RowTile | AttentionTile | HopperTile | ProductTile

_ROW_TILES = {
    "rope": RowTile(4, 4),
    "rope_backward": RowTile(4, 1),
    "activation": RowTile(4, 4),
    "adaln": RowTile(4, 4),
    "adaln_backward": RowTile(4, 3),
    "confidence": RowTile(4, 4),
    "quantize": RowTile(4, 4),
    "ring_append": RowTile(4, 2),
    "shuffle": RowTile(4, 4),
}

# By the largest head size served: the tiles for many queries and for few, with 16-bit inputs. At head sizes 72 and 80
# a tile has at least 16 keys for each warp, or the 16-channel piece would be read 64 bits at a time. Without wgmma,
# a tile with fewer queries than channels is reduced across its warps, in 64 shuffles and not 8.
_ATTENTION_TILES = {
    "sm_80": {
        64: ((128, 64, 8, 3), (64, 64, 4, 3)),
        80: ((64, 64, 4, 3), (64, 64, 4, 3)),
        128: ((128, 64, 8, 3), (128, 32, 8, 3)),
        256: ((64, 32, 8, 2), (32, 32, 4, 2)),
    },
    "sm_89": {
        64: ((128, 64, 8, 3), (64, 64, 4, 3)),
        80: ((64, 64, 4, 3), (64, 64, 4, 3)),
        96: ((128, 64, 8, 3), (64, 32, 4, 3)),
        128: ((128, 32, 8, 3), (128, 32, 8, 3)),
        256: ((64, 32, 8, 2), (32, 32, 4, 2)),
    },
    # wgmma needs 64 rows for each 4 warps. Small heads are bound by the softmax's instructions, and 128 keys at a
    # time take a fifth fewer of those than 64.
    "sm_90": {
        96: ((128, 128, 8, 3), (64, 64, 4, 3)),
        128: ((128, 64, 8, 3), (64, 64, 4, 3)),
        256: ((128, 32, 8, 2), (64, 32, 4, 2)),
    },
    "sm_100": {
        64: ((128, 64, 8, 3), (64, 64, 4, 3)),
        80: ((64, 64, 4, 3), (64, 64, 4, 3)),
        128: ((128, 64, 8, 3), (128, 32, 8, 3)),
        256: ((128, 32, 8, 2), (64, 32, 4, 2)),
    },
    "gfx942": {
        128: ((128, 64, 4, 1), (64, 64, 4, 1)),
        256: ((64, 32, 4, 1), (32, 32, 4, 1)),
    },
}
_ATTENTION_TILES["sm_120"] = _ATTENTION_TILES["sm_89"]

# By head size. The stages fill about 128 KiB.
HOPPER_TILES = {64: HopperTile(4), 72: HopperTile(3), 80: HopperTile(3), 96: HopperTile(3), 128: HopperTile(2)}

FEW_QUERIES = 128
FEW_ROWS = 16  # of a group: the fewest that a tile can have


def builtin_row_tile(kernel: str, target: Target) -> RowTile:
    # The interpreter pays per operation, hardly per element.
    return RowTile(256, 1) if target is INTERPRETER else _ROW_TILES[kernel]


def builtin_attention_tile(target: Target, dtype: torch.dtype, head_dim: int, queries: int) -> AttentionTile:
    """`queries` counts the rows that share a key head: tokens times the group size."""
    if target is INTERPRETER:
        return AttentionTile(fit(512, queries, target, least=16), 256, 4, 1)
    if dtype is torch.float32:
        # Twice the bytes, and without TF32 the products run on the FMA units out of registers.
        return AttentionTile(32, 32 if head_dim <= 64 else 16, 4, 1 if target.name == "gfx942" else 2)
    table = _ATTENTION_TILES[target.name]
    many, few = table[min(size for size in table if size >= head_dim)]
    return AttentionTile(*(few if queries <= FEW_QUERIES else many))


def builtin_attention_backward_tiles(
    target: Target, dtype: torch.dtype, head_dim: int
) -> tuple[AttentionTile, AttentionTile]:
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


def builtin_product_tile(target: Target, dtype: torch.dtype, rows: int) -> ProductTile:
    """`rows` is a group's mean. With few, the time goes in reading weights, and narrow bands keep more in flight."""
    if target is INTERPRETER:
        return ProductTile(64, 256, 256, 4, 1)
    stages = 2 if target.name == "gfx942" or dtype is torch.float32 else 3
    if dtype is torch.float32:
        return ProductTile(FEW_ROWS if rows < FEW_ROWS else 32, 64, 32, 4, stages)
    return ProductTile(FEW_ROWS, 64, 128, 4, stages) if rows < FEW_ROWS else ProductTile(64, 128, 64, 4, stages)


def builtin_quantized_tile(target: Target, rows: int, outputs: int) -> ProductTile:
    """The largest tile that still gives nearly every processor one."""
    if target is INTERPRETER:
        return ProductTile(256, 256, 256, 4, 1)
    stages = 2 if target.name == "gfx942" else 3
    if ceil_div(rows, 128) * ceil_div(outputs, 128) >= 0.9 * target.processors:
        return ProductTile(128, 128, 128, 8, stages)
    return ProductTile(64, 128, 128, 4, stages)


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
