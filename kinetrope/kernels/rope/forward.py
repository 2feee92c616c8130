"""RMS norm and rotation of q and k, in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels import rows
from kinetrope.kernels.rope import rotation
from kinetrope.kernels.rope.call import RopeCall
from kinetrope.runtime import Plan, allocator, current_target, filling, prepare, row_tile, strides_of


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
    program: tl.tensor, side: Side, angles: rotation.Angles, length: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    PIECES: tl.constexpr = TILE.pieces
    COVERED: tl.constexpr = FORM.head_dim * (TILE.heads if FORM.norm == "token" else 1)
    sample, first_token, head = rotation.locate(program, length, TILE, 1)
    token = first_token + tl.arange(0, TILE.token_block)[:, None, None]
    valid = (token < length) & (head < TILE.heads)
    source = side.source + rows.head_offsets(side.strides, sample, token, head, FORM.align)

    turned: tl.tuple = ()
    for turn in tl.static_range(tl.constexpr(TILE.turns)):
        x = rows.load_floats(source + turn * TILE.head_block * rows.aligned(side.strides[2], FORM.align), valid, PIECES)
        if FORM.norm is not None:
            if side.mean_square is not None:
                mean = tl.load(side.mean_square + sample * length + token, mask=token < length, other=1.0)
            else:
                mean = rotation.sum_normalised(rows.multiply_pieces(x, x), FORM, PIECES) * (1.0 / COVERED)
            x = rows.scale_pieces(x, tl.rsqrt(mean + side.eps))
            if side.weight is not None:
                x = rows.multiply_pieces(x, rotation.load_norm_weight(side.weight, head, valid, FORM, PIECES))
        turned += (rotation.rotate(x, angles, (sample, token, head, valid), TILE, FORM, 1.0),)
    # The stores come last, so that the compiler may load the tables and the weight once for all turns.
    out = side.out + ((sample * length + token) * TILE.heads + head) * FORM.head_dim
    for turn in tl.static_range(tl.constexpr(TILE.turns)):
        rows.store_pieces(out + turn * TILE.head_block * FORM.head_dim, turned[turn], valid, PIECES)


@triton.jit
def _mix_values(
    program: tl.tensor, tensors: tl.tuple, strides: tl.tuple, length: tl.tensor, TILE: tl.constexpr, FORM: tl.constexpr
) -> None:
    HEAD: tl.constexpr = TILE.pieces
    source, first_source, share, out = tensors
    sample, first_token, head = rotation.locate(program, length, TILE, 1)
    token = first_token + tl.arange(0, TILE.token_block)[:, None, None]
    valid = (token < length) & (head < TILE.heads)
    (v,) = rows.load_floats(source + rows.head_offsets(strides[0], sample, token, head, FORM.align), valid, HEAD)
    first_rows = first_source + rows.head_offsets(strides[1], sample, token, head, FORM.align)
    (first,) = rows.load_floats(first_rows, valid, HEAD)
    mixed = v + tl.load(share).to(tl.float32) * (first - v)
    rows.store_pieces(out + ((sample * length + token) * TILE.heads + head) * FORM.head_dim, (mixed,), valid, HEAD)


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
    value_strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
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
    angles = rotation.Angles(cos, sin, cos_strides, sin_strides)
    if v is not None:
        if program >= qk_programs:
            _mix_values(program - qk_programs, (v, first_v, share, out_v), value_strides, length, V_TILE, FORM)
            return
    if program < q_programs:
        _rope_tile(program, Side(q, q_weight, q_mean_square, out_q, q_strides, eps), angles, length, Q_TILE, FORM)
    elif k is not None:
        k_side = Side(k, k_weight, k_mean_square, out_k, k_strides, eps)
        _rope_tile(program - q_programs, k_side, angles, length, K_TILE, FORM)


def plan_rope(call: RopeCall) -> Plan:
    q, k, cos, norm, target = call.q, call.k, call.cos, call.norm, current_target(call.q.device)
    pieces, pairing = rotation.cut_head(q.shape[-1], cos.shape[-1], call.interleaved)
    sides, whole_tokens = [q] if k is None else [q, k], norm == "token" and call.q_mean_square is None
    size = row_tile("rope", target, q.dtype, f"{q.shape[-1]}-{pairing}-{norm}")
    tiles, warps = rotation.tile_heads(sides, pieces, whole_tokens, rotation.has_dense_heads(q, k), size, target)
    if norm != "token" and cos.dim() < 4 and sum(block for _, _, block in pieces) > q.shape[-1]:
        tiles = [tile.in_two_turns() for tile in tiles]  # idle lanes issue instructions too, so these must be fewer
    q_programs = tiles[0].programs(q)
    qk_programs = q_programs + (0 if k is None else tiles[1].programs(k))
    v, v_tile, whole_head = call.v, None, rows.whole(q.shape[-1])
    if v is not None:
        (v_tile,), _ = rotation.tile_heads([v], whole_head, False, False, size._replace(warps=warps), target)
    q_strides, k_strides, v_strides, first_v_strides = (strides_of(x, 3) for x in (q, k, v, call.first_v))
    launch = prepare(
        rope_kernel,
        q.device,
        qk_programs + (0 if v is None or v_tile is None else v_tile.programs(v)),
        warps,
        q_strides=q_strides,
        k_strides=k_strides,
        value_strides=v_tile and (v_strides, first_v_strides),
        q_programs=q_programs,
        qk_programs=v_tile and qk_programs,
        Q_TILE=tiles[0],
        K_TILE=tiles[-1],
        V_TILE=v_tile,
        **rotation.form_arguments(call, q, pairing, *q_strides, *k_strides, *v_strides, *first_v_strides),
    )
    return filling(launch, call, *(None if x is None else allocator(x) for x in (q, k, v)))
