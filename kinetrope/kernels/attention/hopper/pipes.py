"""How keys and values reach the Hopper kernel's shared memory: one warp, the *producer*, copies them there with TMA.

TMA fills whatever lies outside its tensor with zeros, but only the device knows where a run of keys ends. So k and v
are described with one more axis, as `[B,Hk,S,KEYS,D]`, whose entry s is the window of rows from s on. A ragged tile is
read from before its window's start. Its empty places then arrive as zeros, and no row outside the run is touched,
however short the run is. Such a row might hold a NaN, which a weight of 0 would not hide.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kinetrope.kernels.attention.hopper.walk import Walk, locate
from kinetrope.kernels.rows import Pieces

KEYS = gl.constexpr(128)
CONSUMERS = gl.constexpr(2)  # the warpgroups that read each tile. Three would spill.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed after Triton 3.6


class Pipe(NamedTuple):
    """A circle of slots, each of which holds a tile."""

    tiles: tl.tuple  # for each piece of the head, [slots, KEYS, width]
    full: tl.tensor  # a barrier for each slot, as is the next
    free: tl.tensor


@gluon.constexpr_function
def shared_layout(width: int, bits: int, rank: int = 2) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(bits * width // 8, 128), element_bitwidth=bits, rank=rank)


def describer(like: Tensor | None, pieces: Pieces) -> Callable[[Any], list[TensorDescriptor | None]]:
    """A function that gives the descriptors of up to two pieces of the head, for a tensor whose memory is laid out as
    that of `like` `[B,Hk,S,D]`."""
    if like is None:
        return lambda x: [None, None]
    shape = [*(max(size, 1) for size in like.shape[:3]), KEYS.value, like.shape[3]]
    steps = zip(like.shape[:3], like.stride(), strict=False)
    sample, head, row = (step if size > 1 and like.numel() else shape[4] for size, step in steps)
    blank, strides = torch.empty(0, dtype=like.dtype, device="meta"), [sample, head, row, row, 1]
    form, bits = partial(TensorDescriptor, blank, shape, strides), 8 * like.itemsize
    forms = [form([1, 1, 1, KEYS.value, size], shared_layout(size, bits, 5)) for _, _, size in pieces]

    def describe(x: Tensor) -> list[TensorDescriptor | None]:
        if x.numel() == 0:  # it is never read, but TMA wants an address
            x = x.new_empty(1)
        elif x.data_ptr() % 16:
            x = x.new_empty_strided(x.shape, x.stride()).copy_(x)
        found: list[Any] = [None, None]
        for place, form in enumerate(forms):
            found[place] = object.__new__(TensorDescriptor)  # its checks take longer than a launch
            vars(found[place]).update(vars(form), base=x)
        return found

    return describe


@gluon.jit
def allocate_pieces(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, PIECES: gl.constexpr) -> tl.tuple:
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    tiles: tl.tuple = ()
    for i in gl.static_range(len(PIECES)):
        tiles += (gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, PIECES[i][2]], shared_layout(PIECES[i][2], BITS)),)
    return tiles


@gluon.jit
def open_pipe(DTYPE: gl.constexpr, SLOTS: gl.constexpr, PIECES: gl.constexpr) -> Pipe:
    full = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(full.index(slot), count=1)
        mbarrier.init(free.index(slot), count=CONSUMERS)
    return Pipe(allocate_pieces(DTYPE, SLOTS, KEYS, PIECES), full, free)


@gluon.jit
def index_pieces(tiles: tl.tuple, index: tl.tensor) -> tl.tuple:
    return [piece.index(index) for piece in tiles]


@gluon.jit
def take(pipe: Pipe, step: tl.tensor) -> tl.tuple:
    """Wait for a program's tile of this number."""
    slot, phase = _slot_of(pipe, step)
    mbarrier.wait(pipe.full.index(slot), phase)
    return index_pieces(pipe.tiles, slot)


@gluon.jit
def release(pipe: Pipe, step: tl.tensor) -> None:
    mbarrier.arrive(pipe.free.index(_slot_of(pipe, step)[0]), count=1)


@gluon.jit
def _slot_of(pipe: Pipe, step: tl.tensor) -> tl.tuple:
    """And the parity of its lap. Dividing takes fewer instructions without a sign."""
    unsigned = gl.cast(step, gl.uint32)
    return (unsigned % pipe.full.shape[0]).to(gl.int32), (unsigned // pipe.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def produce(
    pipes: tl.tuple, own: tl.tuple, ring: tl.tuple, kv_head: tl.tensor, walk: Walk, PIECES: gl.constexpr
) -> None:
    """`own` and `ring` each hold the descriptors of k, those of v, and the sample or stream."""
    WIDTH: gl.constexpr = PIECES[len(PIECES) - 1][0] + PIECES[len(PIECES) - 1][2]
    for tile in range(walk.first, walk.end):
        run, row, empty = locate(walk, tile, KEYS)
        if pipes[0].tiles[0].dtype == gl.int8:
            empty = 0  # packed keys fill whole tiles, with zeros at the end
        for side in gl.static_range(2):
            pipe = pipes[side]
            slot, phase = _slot_of(pipe, tile - walk.first)
            mbarrier.wait(pipe.free.index(slot), phase ^ 1)
            mbarrier.expect(pipe.full.index(slot), KEYS * WIDTH * pipe.tiles[0].dtype.primitive_bitwidth // 8)
            if len(walk.lengths) == 1 or run == len(walk.lengths) - 1:
                _copy(own[side], (own[2], kv_head, row, -empty), pipe, slot, PIECES)
            else:
                _copy(ring[side], (ring[2], kv_head, row, -empty), pipe, slot, PIECES)


@gluon.jit
def _copy(source: tl.tuple, place: tl.tuple, pipe: Pipe, slot: tl.tensor, PIECES: gl.constexpr) -> None:
    for i in gl.static_range(len(PIECES)):
        tile = pipe.tiles[i].index(slot).reshape([1, 1, 1, KEYS, PIECES[i][2]])
        _tma_load(source[i], [place[0], place[1], place[2], place[3], PIECES[i][0]], pipe.full.index(slot), tile)
