"""RMS norm and rotation of q and k, in one launch."""

import triton
import triton.language as tl

from kinetrope.kernels.rotation import (
    cut_head,
    has_dense_heads,
    load_norm_weight,
    locate,
    rotate,
    sum_normalised,
    table_rows,
    tile_heads,
)
from kinetrope.kernels.rows import (
    alignment,
    head_offsets,
    load_floats,
    multiply_pieces,
    scale_pieces,
    store_pieces,
)
from kinetrope.kernels.runtime.calls import RopeCall, strides_of
from kinetrope.kernels.runtime.launch import Plan, allocator, current_target, filling, prepare
from kinetrope.kernels.runtime.tuning import row_tile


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
            x = multiply_pieces(x, load_norm_weight(weight, head, valid, HEAD_DIM, NORM, PIECES))

    cos = table_rows(cos, cos_strides, sample, token, head, TABLE_ALIGN)
    sin = table_rows(sin, sin_strides, sample, token, head, TABLE_ALIGN)
    x = rotate(x, cos, sin, valid, TILE, PAIRS, PAIRING, 1.0)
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
    Q_PIECES: tl.constexpr,
    K_PIECES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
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
            Q_TILE, HEAD_DIM, Q_PIECES, PAIRS, PAIRING, NORM, ALIGN, TABLE_ALIGN,
        )  # fmt: skip
    elif k is not None:
        _rope_tile(
            program - q_programs, k, k_weight, k_mean_square, out_k, cos, sin, k_strides, cos_strides, sin_strides,
            length, eps, K_TILE, HEAD_DIM, K_PIECES, PAIRS, PAIRING, NORM, ALIGN, TABLE_ALIGN,
        )  # fmt: skip


def plan_rope(call: RopeCall) -> Plan:
    q, k, cos, sin, norm = call.q, call.k, call.cos, call.sin, call.norm
    target = current_target(q.device)
    pieces, pairing = cut_head(q.shape[-1], cos.shape[-1], call.interleaved)
    whole_tokens = norm == "token" and call.q_mean_square is None
    tiles, warps = tile_heads(
        [q] if k is None else [q, k],
        pieces,
        whole_tokens,
        has_dense_heads(q, k),
        row_tile("rope", target, q.dtype, f"{q.shape[-1]}-{pairing}-{norm}"),
        target,
    )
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
        eps=float(call.eps),
        Q_TILE=tiles[0],
        K_TILE=tiles[-1],
        HEAD_DIM=q.shape[-1],
        Q_PIECES=tiles[0].repeat(pieces, q.shape[-1]),
        K_PIECES=tiles[-1].repeat(pieces, q.shape[-1]),
        PAIRS=cos.shape[-1],
        PAIRING=pairing,
        NORM=norm,
        ALIGN=alignment(*q_strides, *k_strides),
        TABLE_ALIGN=alignment(*cos_strides, *sin_strides),
    )
    return filling(launch, call, allocator(q), None if k is None else allocator(k))
