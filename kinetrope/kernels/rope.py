"""RMS norm and rotation of q and k, in one launch. A program holds a tile of [tokens, heads, channels]."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.launch import Plan, current_target, prepare
from kinetrope.kernels.rows import (
    Pieces,
    alignment,
    head_offsets,
    load_floats,
    multiply_pieces,
    piece,
    scale_pieces,
    store_pieces,
    strides_of,
    sum_channels,
)
from kinetrope.kernels.targets import INTERPRETER, Target
from kinetrope.kernels.tiles import VECTOR, RowTile, ceil_div, fit, power_of_2_above, power_of_2_below, row_tile


@triton.jit
def rotate(
    x: tl.tuple,
    cos: tl.tensor,
    sin: tl.tensor,
    valid: tl.tensor,
    PAIRS: tl.constexpr,
    PAIRING: tl.constexpr,
    DIRECTION: tl.constexpr,
) -> tl.tuple:
    """Turn a tile's pairs by the angles whose table rows `cos` and `sin` point at; back again if DIRECTION is -1."""
    TOKENS: tl.constexpr = x[0].shape[0]
    HEADS: tl.constexpr = x[0].shape[1]
    BLOCK: tl.constexpr = x[0].shape[2]
    if PAIRING == "halves":
        pair = tl.arange(0, BLOCK)
        c = _load_angles(cos + pair, valid & (pair < PAIRS))
        s = _load_angles(sin + pair, valid & (pair < PAIRS)) * DIRECTION
        rotated: tl.tuple = (x[0] * c - x[1] * s, x[0] * s + x[1] * c)
        if len(x) == 3:
            rotated += (x[2],)
    elif PAIRING == "interleaved":
        # Loading even and odd channels apart would take 16-bit accesses, so they part in registers.
        pair = tl.arange(0, BLOCK // 2)
        c = _load_angles(cos + pair, valid & (pair < PAIRS))
        s = _load_angles(sin + pair, valid & (pair < PAIRS)) * DIRECTION
        a, b = tl.split(tl.reshape(x[0], (TOKENS, HEADS, BLOCK // 2, 2)))
        turned = tl.join(tl.where(pair < PAIRS, a * c - b * s, a), tl.where(pair < PAIRS, a * s + b * c, b))
        rotated = (tl.reshape(turned, (TOKENS, HEADS, BLOCK)),)
    elif PAIRING == "gathered":
        channel = tl.arange(0, BLOCK)
        first = channel < PAIRS
        second = (channel >= PAIRS) & (channel < 2 * PAIRS)
        c = _load_angles(cos + channel, valid & first) + _load_angles(cos + (channel - PAIRS), valid & second)
        s = _load_angles(sin + (channel - PAIRS), valid & second) - _load_angles(sin + channel, valid & first)
        partner = tl.where(first, channel + PAIRS, tl.where(second, channel - PAIRS, channel))
        partners = tl.gather(x[0], tl.broadcast_to(partner[None, None, :], (TOKENS, HEADS, BLOCK)), axis=2)
        rotated = (tl.where(first | second, x[0] * c + partners * (s * DIRECTION), x[0]),)
    else:
        rotated = x
    return rotated


@triton.jit
def _load_angles(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def sum_normalised(x: tl.tuple, NORM: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    """The sum over whatever one norm covers: a head, or all heads of a token."""
    total = sum_channels(x, PIECES)
    if NORM == "token":
        total = tl.sum(total, axis=1, keep_dims=True)
    return total


@triton.jit
def load_norm_weight(
    weight: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NORM: tl.constexpr,
    PIECES: tl.constexpr,
) -> tl.tuple:
    return load_floats(weight + head * (HEAD_DIM if NORM == "token" else 0), head < HEADS, PIECES)


@triton.jit
def locate(program: tl.tensor, length: tl.tensor, TILE: tl.constexpr, STEPS: tl.constexpr) -> tl.tuple:
    """A program's sample, first token and heads. Neighbours take the same tokens, and share table rows."""
    HEAD_TILES: tl.constexpr = (TILE.heads + TILE.head_block - 1) // TILE.head_block
    token_tiles = tl.cdiv(length, TILE.token_block * STEPS)
    head = program % HEAD_TILES * TILE.head_block + tl.arange(0, TILE.head_block)[None, :, None]
    first_token = (program // HEAD_TILES % token_tiles).to(tl.int64) * (TILE.token_block * STEPS)
    return (program // HEAD_TILES // token_tiles).to(tl.int64), first_token, head


@triton.jit
def _rope_tile(
    program: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    mean_square: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    length: tl.tensor,
    eps: tl.tensor,
    TILE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PIECES: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIRING: tl.constexpr,
    NORM: tl.constexpr,
    ALIGN: tl.constexpr,
    TABLE_ALIGN: tl.constexpr,
) -> None:
    sample, first_token, head = locate(program, length, TILE, 1)
    token = first_token + tl.arange(0, TILE.token_block)[:, None, None]
    valid = (token < length) & (head < TILE.heads)
    x = load_floats(source + head_offsets(strides, sample, token, head, ALIGN), valid, PIECES)

    if NORM is not None:
        if mean_square is not None:
            mean = tl.load(mean_square + sample * length + token, mask=token < length, other=1.0)
        else:
            COVERED: tl.constexpr = HEAD_DIM * (TILE.heads if NORM == "token" else 1)
            mean = sum_normalised(multiply_pieces(x, x), NORM, PIECES) * (1.0 / COVERED)
        x = scale_pieces(x, tl.rsqrt(mean + eps))
        if weight is not None:
            x = multiply_pieces(x, load_norm_weight(weight, head, TILE.heads, HEAD_DIM, NORM, PIECES))

    # Every head reads the angles for itself, from L1. Sharing one copy would go through shared memory.
    cos += head_offsets(cos_strides + (0,), sample, token, head, TABLE_ALIGN)
    sin += head_offsets(sin_strides + (0,), sample, token, head, TABLE_ALIGN)
    x = rotate(x, cos, sin, valid, PAIRS, PAIRING, 1.0)
    store_pieces(out + ((sample * length + token) * TILE.heads + head) * HEAD_DIM, x, valid, PIECES)


@triton.jit(do_not_specialize=["length", "q_programs"])
def rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_mean_square: tl.tensor,
    k_mean_square: tl.tensor,
    out_q: tl.tensor,
    out_k: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    length: tl.tensor,
    q_programs: tl.tensor,
    eps: tl.float32,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PIECES: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIRING: tl.constexpr,
    NORM: tl.constexpr,
    ALIGN: tl.constexpr,
    TABLE_ALIGN: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    if program < q_programs:
        _rope_tile(
            program, q, q_weight, q_mean_square, out_q, cos, sin, q_strides, cos_strides, sin_strides, length, eps,
            Q_TILE, HEAD_DIM, PIECES, PAIRS, PAIRING, NORM, ALIGN, TABLE_ALIGN,
        )  # fmt: skip
    elif k is not None:
        _rope_tile(
            program - q_programs, k, k_weight, k_mean_square, out_k, cos, sin, k_strides, cos_strides, sin_strides,
            length, eps, K_TILE, HEAD_DIM, PIECES, PAIRS, PAIRING, NORM, ALIGN, TABLE_ALIGN,
        )  # fmt: skip


class HeadTile(NamedTuple):
    heads: int
    head_block: int
    token_block: int

    def programs(self, x: Tensor, steps: int = 1) -> int:
        if x.numel() == 0:
            return 0
        samples = x.shape[0] if x.dim() == 4 else 1
        return samples * ceil_div(x.shape[-3], self.token_block * steps) * ceil_div(self.heads, self.head_block)


def cut_head(head_dim: int, pairs: int, interleaved: bool) -> tuple[Pieces, str]:
    """How a head lies in registers, and how `rotate` finds each channel's partner there."""
    if pairs == 0:
        return ((0, head_dim, power_of_2_above(head_dim)),), "none"
    if interleaved:
        return piece(0, head_dim), "interleaved"
    if pairs % VECTOR and head_dim % VECTOR == 0:
        # The second half starts off a 16-byte boundary (head size 72), so the head is loaded whole.
        return piece(0, head_dim), "gathered"
    return piece(0, pairs) + piece(pairs, pairs) + piece(2 * pairs, head_dim - 2 * pairs), "halves"


def tile_heads(
    tensors: list[Tensor], pieces: Pieces, whole_tokens: bool, tile: RowTile, target: Target
) -> tuple[list[HeadTile], int]:
    """A tile for each tensor, and the warps that they share. A norm across heads needs `whole_tokens`."""
    blocks = [block for _, _, block in pieces]
    # A piece with fewer than 8 elements per thread would be read in narrower accesses.
    rows = max(
        power_of_2_below(tile.elements(target) // sum(blocks)), tile.warps * target.warp_size * VECTOR // min(blocks)
    )
    rows = min(rows, power_of_2_below(4 * tile.elements(target) // sum(blocks)))
    warps = tile.warps
    if whole_tokens:
        rows = max(rows, *(power_of_2_above(x.shape[-2]) for x in tensors))
        warps = max(warps, min(16, power_of_2_below(tile.warps * rows * sum(blocks) // tile.elements(target))))
    tiles = []
    for x in tensors:
        heads = max(x.shape[-2], 1)
        # The largest power of two that divides the heads leaves no lane idle.
        head_block = power_of_2_above(heads) if whole_tokens or target is INTERPRETER else heads & -heads
        head_block = min(head_block, rows)
        tiles.append(HeadTile(heads, head_block, fit(rows // head_block, x.shape[-3], target)))
    return tiles, warps


def plan_rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    q_mean_square: Tensor | None,
    k_mean_square: Tensor | None,
    interleaved: bool,
    norm: str | None,
    eps: float,
) -> Plan:
    target = current_target(q.device)
    pieces, pairing = cut_head(q.shape[-1], cos.shape[-1], interleaved)
    means_given = q_mean_square is not None
    whole_tokens = norm == "token" and not means_given
    tiles, warps = tile_heads([q] if k is None else [q, k], pieces, whole_tokens, row_tile("rope", target), target)
    q_programs = tiles[0].programs(q)
    q_strides, k_strides = strides_of(q, 3), strides_of(k, 3)
    cos_strides, sin_strides = strides_of(cos, 2), strides_of(sin, 2)
    launch = prepare(
        rope_kernel,
        q.device,
        q_programs + (0 if k is None else tiles[1].programs(k)),
        warps,
        q_strides=q_strides,
        k_strides=k_strides,
        cos_strides=cos_strides,
        sin_strides=sin_strides,
        length=q.shape[-3],
        q_programs=q_programs,
        eps=float(eps),
        Q_TILE=tiles[0],
        K_TILE=tiles[-1],
        HEAD_DIM=q.shape[-1],
        PIECES=pieces,
        PAIRS=cos.shape[-1],
        PAIRING=pairing,
        NORM=norm,
        ALIGN=alignment(*q_strides, *k_strides),
        TABLE_ALIGN=alignment(*cos_strides, *sin_strides),
    )

    def run(q: Tensor, k: Tensor | None, *others: Any) -> list[Tensor]:
        if means_given:
            others = (*others[:4], *(mean if mean is None else mean.contiguous() for mean in others[4:]))
        out_q = torch.empty_like(q, memory_format=torch.contiguous_format)
        out_k = None if k is None else torch.empty_like(k, memory_format=torch.contiguous_format)
        launch(q, k, *others, out_q, out_k)
        return [out_q] if out_k is None else [out_q, out_k]

    return run
