"""RMS norm and rotation of q and k in one launch, on tiles of [tokens, heads, channels] as the backward has too."""

from itertools import chain
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels import rows
from kinetrope.kernels.rope.call import RopeBackwardCall, RopeCall
from kinetrope.kernels.rows import Pieces, aligned, alignment, chunks, load_floats, row_offsets, sum_channels, whole
from kinetrope.runtime import INTERPRETER, Target, current_target
from kinetrope.runtime.launch import Plan, allocator, filling, prepare, strides_of
from kinetrope.runtime.tiles import VECTOR, RowTile, ceil_div, fit, power_of_2_above, power_of_2_below, row_tile

_MOST_REPEATS = 7


class Angles(NamedTuple):
    cos: tl.tensor
    sin: tl.tensor
    strides: tl.tuple  # the kernel's


class HeadForm(NamedTuple):
    """What a kernel is compiled for, but for its tile."""

    head_dim: int
    pairs: int
    pairing: str  # see `cut_head`
    norm: str | None
    align: int
    table_align: int


@triton.jit
def rotate(
    x: tl.tuple, angles: Angles, place: tl.tuple, TILE: tl.constexpr, FORM: tl.constexpr, DIRECTION: tl.constexpr
) -> tl.tuple:
    """Turn a tile's pairs by their tokens' angles; back again if DIRECTION is -1."""
    sample, token, head, valid = place
    # Every head reads the angles for itself, from L1. Sharing one copy would go through shared memory.
    cos = angles.cos + row_offsets(angles.strides.cos, sample, token, FORM.table_align) + 0 * head
    sin = angles.sin + row_offsets(angles.strides.sin, sample, token, FORM.table_align) + 0 * head
    REPEATS: tl.constexpr = TILE.repeats
    PER_HEAD: tl.constexpr = len(x) // REPEATS
    rotated: tl.tuple = ()
    for repeat in tl.static_range(REPEATS):
        own_cos, own_sin = cos, sin
        if len(angles.strides.cos) == 3:  # a table for each head
            own = (head + repeat * TILE.head_block).to(tl.int64)
            own_cos += own * aligned(angles.strides.cos[2], FORM.table_align)
            own_sin += own * aligned(angles.strides.sin[2], FORM.table_align)
        heads: tl.tuple = ()
        for i in tl.static_range(PER_HEAD):
            heads += (x[repeat * PER_HEAD + i],)
        rotated += _rotate_heads(heads, own_cos, own_sin, valid, FORM, DIRECTION)
    return rotated


@triton.jit
def _rotate_heads(
    x: tl.tuple, cos: tl.tensor, sin: tl.tensor, valid: tl.tensor, FORM: tl.constexpr, DIRECTION: tl.constexpr
) -> tl.tuple:
    TOKENS: tl.constexpr = x[0].shape[0]
    HEADS: tl.constexpr = x[0].shape[1]
    BLOCK: tl.constexpr = x[0].shape[2]
    if FORM.pairing != "none":
        pair = tl.arange(0, BLOCK if FORM.pairing == "halves" else BLOCK // 2)
        c = tl.load(cos + pair, mask=valid & (pair < FORM.pairs), other=0.0).to(tl.float32)
        s = tl.load(sin + pair, mask=valid & (pair < FORM.pairs), other=0.0).to(tl.float32) * DIRECTION
    if FORM.pairing == "halves":
        x = (x[0] * c - x[1] * s, x[0] * s + x[1] * c) + x[2:]
    elif FORM.pairing == "interleaved":
        # Loading even and odd channels apart would take 16-bit accesses, so they part in registers.
        a, b = tl.split(tl.reshape(x[0], (TOKENS, HEADS, BLOCK // 2, 2)))
        turned = tl.join(tl.where(pair < FORM.pairs, a * c - b * s, a), tl.where(pair < FORM.pairs, a * s + b * c, b))
        x = (tl.reshape(turned, (TOKENS, HEADS, BLOCK)),)
    return x


@triton.jit
def sum_normalised(x: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """The sum over whatever one norm covers: a head, or all heads of a token."""
    total = sum_channels(x)
    if FORM.norm == "token":
        total = tl.sum(total, axis=1, keep_dims=True)
    return total


@triton.jit
def load_norm_weight(
    weight: tl.tensor, head: tl.tensor, valid: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    STEP: tl.constexpr = FORM.head_dim if FORM.norm == "token" else 0
    return load_floats(weight + tl.broadcast_to(head, valid.shape) * STEP, valid, TILE)


@triton.jit
def locate(program: tl.tensor, length: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A program's sample, first token and heads. Neighbours take the same tokens, and share table rows."""
    HEADS: tl.constexpr = TILE.head_block * TILE.turns
    HEAD_TILES: tl.constexpr = (TILE.heads // TILE.repeats + HEADS - 1) // HEADS
    token_tiles = tl.cdiv(length, TILE.token_block * TILE.steps)
    head = program % HEAD_TILES * HEADS + tl.arange(0, TILE.head_block)[None, :, None]
    first_token = (program // HEAD_TILES % token_tiles).to(tl.int64) * (TILE.token_block * TILE.steps)
    return (program // HEAD_TILES // token_tiles).to(tl.int64), first_token, head


class HeadTile(NamedTuple):
    heads: int
    head_block: int
    token_block: int
    repeats: int  # blocks of heads that one program holds, as further pieces: 40 heads are 5 × 8
    pieces: Pieces  # of all the repeats
    turns: int = 1  # blocks of heads that it takes one after another, with one load of the tables
    steps: int = 1  # blocks of tokens that it takes in a loop

    def in_two_turns(self) -> "HeadTile":
        if self.head_block == 1 or self.heads % self.head_block:
            return self
        return self._replace(head_block=self.head_block // 2, token_block=2 * self.token_block, turns=2)

    @property
    def head_tiles(self) -> int:
        return ceil_div(self.heads, self.head_block * self.repeats * self.turns)

    def programs(self, x: Tensor) -> int:
        if x.numel() == 0:
            return 0
        samples = x.shape[0] if x.dim() == 4 else 1
        return samples * ceil_div(x.shape[-3], self.token_block * self.steps) * self.head_tiles


def cut_head(head_dim: int, pairs: int, interleaved: bool) -> tuple[Pieces, str]:
    """How a head lies in registers, and how `rotate` finds each channel's partner there."""
    if pairs == 0:
        return whole(head_dim), "none"
    if interleaved:
        return whole(head_dim), "interleaved"
    # At head size 72 the halves take 64-bit accesses, which cost far less than finding partners in a whole head.
    # Pieces of one size share a layout, so a norm sums them without going through shared memory.
    block = power_of_2_above(max(pairs, ceil_div(head_dim - 2 * pairs, 4)))
    return ((0, pairs, block), (pairs, pairs, block), *chunks(2 * pairs, head_dim, block)), "halves"


def tile_heads(
    tensors: list[Tensor], pieces: Pieces, whole_tokens: bool, dense_heads: bool, tile: RowTile, target: Target
) -> tuple[list[HeadTile], int]:
    """A tile for each tensor, and the warps that they share. A norm across heads needs `whole_tokens`."""
    cuts = []
    for x in tensors:
        heads = max(x.shape[-2], 1)
        even = heads & -heads  # the largest power of two that leaves no lane idle
        if whole_tokens and dense_heads and heads // even <= _MOST_REPEATS:
            cuts.append((heads, even, heads // even))
        else:
            cuts.append((heads, power_of_2_above(heads) if whole_tokens or target is INTERPRETER else even, 1))

    block, warp_span = pieces[0][2], target.warp_size * VECTOR
    lanes = block * len(pieces) * max(repeats for _, _, repeats in cuts)
    # A piece with fewer than 8 elements per thread would be read in narrower accesses.
    held = max(power_of_2_below(tile.elements(target) // lanes), tile.warps * warp_span // block)
    if whole_tokens:
        held = max(held, *(head_block for _, head_block, _ in cuts))
    needed = power_of_2_below(tile.warps * held * lanes // tile.elements(target))
    tiles = []
    for x, (heads, head_block, repeats) in zip(tensors, cuts, strict=True):
        head_block, token_block = min(head_block, held), fit(max(held // head_block, 1), x.shape[-3], target)
        steps = [repeat * head_block * x.shape[-1] for repeat in range(repeats)]
        repeated = tuple((step + start, length, size) for step in steps for start, length, size in pieces)
        tiles.append(HeadTile(heads, head_block, token_block, repeats, repeated))
    return tiles, max(tile.warps, min(needed, held * block // warp_span, 16))


def form_arguments(call: RopeCall | RopeBackwardCall, like: Tensor, pairing: str, **heads: Any) -> dict[str, Any]:
    """What the forward and the backward kernel take alike, with the strides of their tensors of `heads`."""
    given = {name: strides_of(tensor, 3) for name, tensor in heads.items() if tensor is not None}
    cos, sin = (strides_of(table, max(table.dim() - 1, 2)) for table in (call.cos, call.sin))
    align, strides = alignment(*chain(*given.values())), rows.stride_tuple(3, **given, cos=cos, sin=sin)
    form = HeadForm(like.shape[-1], call.cos.shape[-1], pairing, call.norm, align, alignment(*cos, *sin))
    return {"strides": strides, "length": like.shape[-3], "eps": float(call.eps), "FORM": form}


def has_dense_heads(*tensors: Tensor | None) -> bool:
    return all(x is None or x.stride(-2) == x.shape[-1] for x in tensors)


class Side(NamedTuple):
    """q or k, with what belongs to it."""

    source: tl.tensor
    weight: tl.tensor
    mean_square: tl.tensor
    out: tl.tensor
    strides: tl.tuple
    eps: tl.tensor


@triton.jit
def _rope_tile(
    program: tl.tensor, side: Side, angles: Angles, length: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    COVERED: tl.constexpr = FORM.head_dim * (TILE.heads if FORM.norm == "token" else 1)
    sample, first_token, head = locate(program, length, TILE)
    token = first_token + tl.arange(0, TILE.token_block)[:, None, None]
    valid = (token < length) & (head < TILE.heads)
    source = side.source + rows.head_offsets(side.strides, sample, token, head, FORM.align)

    turned: tl.tuple = ()
    for turn in tl.static_range(tl.constexpr(TILE.turns)):
        x = load_floats(source + turn * TILE.head_block * aligned(side.strides[2], FORM.align), valid, TILE)
        if FORM.norm is not None:
            if side.mean_square is not None:
                mean = tl.load(side.mean_square + sample * length + token, mask=token < length, other=1.0)
            else:
                mean = sum_normalised(rows.multiply_pieces(x, x), FORM) * (1.0 / COVERED)
            x = rows.scale_pieces(x, tl.rsqrt(mean + side.eps))
            if side.weight is not None:
                x = rows.multiply_pieces(x, load_norm_weight(side.weight, head, valid, TILE, FORM))
        turned += (rotate(x, angles, (sample, token, head, valid), TILE, FORM, 1.0),)
    # The stores come last, so that the compiler may load the tables and the weight once for all turns.
    out = side.out + ((sample * length + token) * TILE.heads + head) * FORM.head_dim
    for turn in tl.static_range(tl.constexpr(TILE.turns)):
        rows.store_pieces(out + turn * TILE.head_block * FORM.head_dim, turned[turn], valid, TILE)


@triton.jit
def _mix_values(
    program: tl.tensor, tensors: tl.tuple, strides: tl.tuple, length: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    source, first_source, share, out = tensors
    sample, first_token, head = locate(program, length, TILE)
    token = first_token + tl.arange(0, TILE.token_block)[:, None, None]
    valid = (token < length) & (head < TILE.heads)
    (v,) = load_floats(source + rows.head_offsets(strides.v, sample, token, head, FORM.align), valid, TILE)
    first_rows = first_source + rows.head_offsets(strides.first_v, sample, token, head, FORM.align)
    (first,) = load_floats(first_rows, valid, TILE)
    mixed = v + tl.load(share).to(tl.float32) * (first - v)
    rows.store_pieces(out + ((sample * length + token) * TILE.heads + head) * FORM.head_dim, (mixed,), valid, TILE)


@triton.jit(do_not_specialize=["length", "q_programs", "qk_programs"], do_not_specialize_on_alignment=["share"])
def rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_mean_square: tl.tensor,
    k_mean_square: tl.tensor,
    v: tl.tensor,
    first_v: tl.tensor,
    share: tl.tensor,
    out_q: tl.tensor,
    out_k: tl.tensor,
    out_v: tl.tensor,
    strides: tl.tuple,
    length: tl.tensor,
    q_programs: tl.tensor,
    qk_programs: tl.tensor,
    eps: tl.float32,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    V_TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    angles = Angles(cos, sin, strides)
    if v is not None:
        if program >= qk_programs:
            _mix_values(program - qk_programs, (v, first_v, share, out_v), strides, length, V_TILE, FORM)
            return
    if program < q_programs:
        _rope_tile(program, Side(q, q_weight, q_mean_square, out_q, strides.q, eps), angles, length, Q_TILE, FORM)
    elif k is not None:
        k_side = Side(k, k_weight, k_mean_square, out_k, strides.k, eps)
        _rope_tile(program - q_programs, k_side, angles, length, K_TILE, FORM)


def plan_rope(call: RopeCall) -> Plan:
    q, k, cos, norm, target = call.q, call.k, call.cos, call.norm, current_target(call.q.device)
    pieces, pairing = cut_head(q.shape[-1], cos.shape[-1], call.interleaved)
    sides, whole_tokens = [q] if k is None else [q, k], norm == "token" and call.q_mean_square is None
    size = row_tile("rope", target, q.dtype, f"{q.shape[-1]}-{pairing}-{norm}")
    tiles, warps = tile_heads(sides, pieces, whole_tokens, has_dense_heads(q, k), size, target)
    if norm != "token" and cos.dim() < 4 and sum(block for _, _, block in pieces) > q.shape[-1]:
        tiles = [tile.in_two_turns() for tile in tiles]  # idle lanes issue instructions too, so these must be fewer
    q_programs = tiles[0].programs(q)
    qk_programs = q_programs + (0 if k is None else tiles[1].programs(k))
    v, v_tile, whole_head = call.v, None, whole(q.shape[-1])
    if v is not None:
        (v_tile,), _ = tile_heads([v], whole_head, False, False, size._replace(warps=warps), target)
    launch = prepare(
        rope_kernel,
        q.device,
        qk_programs + (0 if v is None or v_tile is None else v_tile.programs(v)),
        warps,
        q_programs=q_programs,
        qk_programs=v_tile and qk_programs,
        Q_TILE=tiles[0],
        K_TILE=tiles[-1],
        V_TILE=v_tile,
        **form_arguments(call, q, pairing, q=q, k=k, v=v, first_v=call.first_v),
    )
    return filling(launch, call, *(None if x is None else allocator(x) for x in (q, k, v)))
