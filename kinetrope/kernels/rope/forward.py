"""RMS norm and rotation of q and k, in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels.rope.call import RopeCall
from kinetrope.kernels.rope.rotation import (
    Angles,
    HeadForm,
    cut_head,
    has_dense_heads,
    load_norm_weight,
    locate,
    rotate,
    sum_normalised,
    tile_heads,
)
from kinetrope.kernels.rows import (
    aligned,
    alignment,
    head_offsets,
    load_floats,
    multiply_pieces,
    scale_pieces,
    store_pieces,
    whole,
)
from kinetrope.runtime.context import current_target
from kinetrope.runtime.launch import Plan, allocator, filling, prepare, strides_of
from kinetrope.runtime.tiles import row_tile


class Side(NamedTuple):
    """q or k, with what belongs to it."""

    source: tl.tensor
    weight: tl.tensor
    mean_square: tl.tensor
    out: tl.tensor
    strides: tl.tuple


@triton.jit
def _rope_tile(
    program: tl.tensor,
    side: Side,
    angles: Angles,
    length: tl.tensor,
    eps: tl.tensor,
    TILE: tl.constexpr,
    PIECES: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    COVERED: tl.constexpr = FORM.head_dim * (TILE.heads if FORM.norm == "token" else 1)
    sample, first_token, head = locate(program, length, TILE, 1)
    token = first_token + tl.arange(0, TILE.token_block)[:, None, None]
    valid = (token < length) & (head < TILE.heads)
    source = side.source + head_offsets(side.strides, sample, token, head, FORM.align)

    turned: tl.tuple = ()
    for turn in tl.static_range(tl.constexpr(TILE.turns)):
        x = load_floats(source + turn * TILE.head_block * aligned(side.strides[2], FORM.align), valid, PIECES)
        if FORM.norm is not None:
            if side.mean_square is not None:
                mean = tl.load(side.mean_square + sample * length + token, mask=token < length, other=1.0)
            else:
                mean = sum_normalised(multiply_pieces(x, x), tl.constexpr(FORM.norm), PIECES) * (1.0 / COVERED)
            x = scale_pieces(x, tl.rsqrt(mean + eps))
            if side.weight is not None:
                x = multiply_pieces(x, load_norm_weight(side.weight, head, valid, FORM, PIECES))
        turned += (rotate(x, angles, sample, token, head, valid, TILE, FORM, 1.0),)
    # The stores come last, so that the compiler may load the tables and the weight once for all turns.
    out = side.out + ((sample * length + token) * TILE.heads + head) * FORM.head_dim
    for turn in tl.static_range(tl.constexpr(TILE.turns)):
        store_pieces(out + turn * TILE.head_block * FORM.head_dim, turned[turn], valid, PIECES)


@triton.jit
def _mix_values(
    program: tl.tensor,
    sources: tl.tuple,
    strides: tl.tuple,
    share: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    TILE: tl.constexpr,
    HEAD: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    sample, first_token, head = locate(program, length, TILE, 1)
    token = first_token + tl.arange(0, TILE.token_block)[:, None, None]
    valid = (token < length) & (head < TILE.heads)
    v = load_floats(sources[0] + head_offsets(strides[0], sample, token, head, FORM.align), valid, HEAD)[0]
    first = load_floats(sources[1] + head_offsets(strides[1], sample, token, head, FORM.align), valid, HEAD)[0]
    mixed = v + tl.load(share).to(tl.float32) * (first - v)
    store_pieces(out + ((sample * length + token) * TILE.heads + head) * FORM.head_dim, (mixed,), valid, HEAD)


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
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    first_v_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    length: tl.tensor,
    q_programs: tl.tensor,
    qk_programs: tl.tensor,
    eps: tl.float32,
    Q_TILE: tl.constexpr,
    K_TILE: tl.constexpr,
    Q_PIECES: tl.constexpr,
    K_PIECES: tl.constexpr,
    V_TILE: tl.constexpr,
    V_PIECES: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    angles = Angles(cos, sin, cos_strides, sin_strides)
    if v is not None:
        if program >= qk_programs:
            sources, strides = (v, first_v), (v_strides, first_v_strides)
            _mix_values(program - qk_programs, sources, strides, share, out_v, length, V_TILE, V_PIECES, FORM)
            return
    if program < q_programs:
        q_side = Side(q, q_weight, q_mean_square, out_q, q_strides)
        _rope_tile(program, q_side, angles, length, eps, Q_TILE, Q_PIECES, FORM)
    elif k is not None:
        k_side = Side(k, k_weight, k_mean_square, out_k, k_strides)
        _rope_tile(program - q_programs, k_side, angles, length, eps, K_TILE, K_PIECES, FORM)


def plan_rope(call: RopeCall) -> Plan:
    q, k, cos, sin, norm = call.q, call.k, call.cos, call.sin, call.norm
    target = current_target(q.device)
    pieces, pairing = cut_head(q.shape[-1], cos.shape[-1], call.interleaved)
    whole_tokens = norm == "token" and call.q_mean_square is None
    size = row_tile("rope", target, q.dtype, f"{q.shape[-1]}-{pairing}-{norm}")
    tiles, warps = tile_heads([q] if k is None else [q, k], pieces, whole_tokens, has_dense_heads(q, k), size, target)
    if norm != "token" and cos.dim() < 4 and sum(block for _, _, block in pieces) > q.shape[-1]:
        tiles = [tile.in_two_turns() for tile in tiles]  # idle lanes issue instructions too, so these must be fewer
    q_programs = tiles[0].programs(q)
    qk_programs = q_programs + (0 if k is None else tiles[1].programs(k))
    v, v_tile = call.v, None
    if v is not None:
        (v_tile,), _ = tile_heads([v], whole(q.shape[-1]), False, False, size._replace(warps=warps), target)
    q_strides, k_strides, v_strides, first_v_strides = (strides_of(x, 3) for x in (q, k, v, call.first_v))
    cos_strides, sin_strides = (strides_of(table, max(table.dim() - 1, 2)) for table in (cos, sin))
    alignments = alignment(*q_strides, *k_strides, *v_strides, *first_v_strides), alignment(*cos_strides, *sin_strides)
    launch = prepare(
        rope_kernel,
        q.device,
        qk_programs + (0 if v is None or v_tile is None else v_tile.programs(v)),
        warps,
        q_strides=q_strides,
        k_strides=k_strides,
        v_strides=v_tile and v_strides,
        first_v_strides=v_tile and first_v_strides,
        cos_strides=cos_strides,
        sin_strides=sin_strides,
        length=q.shape[-3],
        q_programs=q_programs,
        qk_programs=v_tile and qk_programs,
        eps=float(call.eps),
        Q_TILE=tiles[0],
        K_TILE=tiles[-1],
        Q_PIECES=tiles[0].repeat(pieces, q.shape[-1]),
        K_PIECES=tiles[-1].repeat(pieces, q.shape[-1]),
        V_TILE=v_tile,
        V_PIECES=whole(q.shape[-1]),
        FORM=HeadForm(q.shape[-1], cos.shape[-1], pairing, norm, *alignments),
    )
    return filling(launch, call, *(None if x is None else allocator(x) for x in (q, k, v)))
