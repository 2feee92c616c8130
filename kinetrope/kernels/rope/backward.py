"""The gradient of `rope` for one of q and k: turn the gradient back, then go through the norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.rope.call import RopeBackwardCall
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
    add_pieces,
    alignment,
    head_offsets,
    load_floats,
    multiply_pieces,
    scale_pieces,
    store_pieces,
)
from kinetrope.runtime.context import current_target
from kinetrope.runtime.launch import Plan, prepare, strides_of
from kinetrope.runtime.targets import INTERPRETER
from kinetrope.runtime.tiles import builtin_row_tile

# Tiles of tokens that a program sums the weight's gradient over. Partial sums, unlike atomics, repeat bit for bit.
_WEIGHT_STEPS = 8


@triton.jit(do_not_specialize=["length"])
def rope_backward_kernel(
    grad: tl.tensor,
    source: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    weight: tl.tensor,
    mean_square: tl.tensor,
    out_grad: tl.tensor,
    out_weight_sums: tl.tensor,
    out_mean_square_grad: tl.tensor,
    grad_strides: tl.tuple,
    strides: tl.tuple,
    cos_strides: tl.tuple,
    sin_strides: tl.tuple,
    length: tl.tensor,
    eps: tl.float32,
    TILE: tl.constexpr,
    STEPS: tl.constexpr,
    PIECES: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    COVERED: tl.constexpr = FORM.head_dim * (TILE.heads if FORM.norm == "token" else 1)
    sample, first_token, head = locate(tl.program_id(0), length, TILE, STEPS)
    angles = Angles(cos, sin, cos_strides, sin_strides)
    weight_sums: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        weight_sums += (tl.full((TILE.token_block, TILE.head_block, PIECES[i][2]), 0, tl.float32),)

    for step in range(STEPS):
        token = first_token + step * TILE.token_block + tl.arange(0, TILE.token_block)[:, None, None]
        row = sample * length + token
        valid = (token < length) & (head < TILE.heads)
        g = load_floats(grad + head_offsets(grad_strides, sample, token, head, FORM.align), valid, PIECES)
        g = rotate(g, angles, sample, token, head, valid, TILE, FORM, -1.0)

        if FORM.norm is not None:
            x = load_floats(source + head_offsets(strides, sample, token, head, FORM.align), valid, PIECES)
            if mean_square is not None:
                mean = tl.load(mean_square + row, mask=token < length, other=1.0)
            else:
                mean = sum_normalised(multiply_pieces(x, x), tl.constexpr(FORM.norm), PIECES) * (1.0 / COVERED)
            # With eps = 0 a padding row would be 0 × inf, and spoil the sums.
            inverse_rms = tl.where(token < length, tl.rsqrt(mean + eps), 0.0)
            normalised = scale_pieces(x, inverse_rms)
            if weight is not None:
                weight_sums = add_pieces(weight_sums, multiply_pieces(g, normalised))
                g = multiply_pieces(g, load_norm_weight(weight, head, valid, FORM, PIECES))
            along = sum_normalised(multiply_pieces(g, normalised), tl.constexpr(FORM.norm), PIECES)
            if mean_square is not None:
                tl.store(out_mean_square_grad + row, -0.5 * inverse_rms * inverse_rms * along, mask=token < length)
            else:
                g = add_pieces(g, scale_pieces(normalised, along * (-1.0 / COVERED)))
            g = scale_pieces(g, inverse_rms)
        store_pieces(out_grad + (row * TILE.heads + head) * FORM.head_dim, g, valid, PIECES)

    if weight is not None:
        totals: tl.tuple = ()
        for i in tl.static_range(len(PIECES)):
            totals += (tl.sum(weight_sums[i], axis=0, keep_dims=True),)
        part = sample * tl.cdiv(length, TILE.token_block * STEPS) + first_token // (TILE.token_block * STEPS)
        store_pieces(out_weight_sums + (part * TILE.heads + head) * FORM.head_dim, totals, head < TILE.heads, PIECES)


def plan_rope_backward(call: RopeBackwardCall) -> Plan:
    """The plan returns the gradient of x, then those of `weight` and `mean_square` where they are given."""
    grad, x, cos, sin, weight, norm = call.grad, call.x, call.cos, call.sin, call.weight, call.norm
    target = current_target(grad.device)
    *_, length, heads, head_dim = grad.shape
    pieces, pairing = cut_head(head_dim, cos.shape[-1], call.interleaved)
    (tile,), warps = tile_heads(
        [grad], pieces, norm == "token", has_dense_heads(grad, x), builtin_row_tile(target, vectors=1), target
    )
    steps = 1 if weight is None or target is INTERPRETER else _WEIGHT_STEPS
    programs = tile.programs(grad, steps)
    parts = programs // tile.head_tiles
    grad_strides, strides = strides_of(grad, 3), strides_of(x, 3)
    cos_strides, sin_strides = (strides_of(table, max(table.dim() - 1, 2)) for table in (cos, sin))
    alignments = alignment(*grad_strides, *strides), alignment(*cos_strides, *sin_strides)
    launch = prepare(
        rope_backward_kernel,
        grad.device,
        programs,
        warps,
        grad_strides=grad_strides,
        strides=strides,
        cos_strides=cos_strides,
        sin_strides=sin_strides,
        length=length,
        eps=float(call.eps),
        TILE=tile,
        STEPS=steps,
        PIECES=tile.repeat(pieces, head_dim),
        FORM=HeadForm(head_dim, cos.shape[-1], pairing, norm, *alignments),
    )

    def run(call: RopeBackwardCall) -> list[Tensor]:
        grad, weight, mean_square = call.grad, call.weight, call.mean_square
        x_grad = grad.new_empty(grad.shape)
        sums = None if weight is None else grad.new_empty((parts, heads, head_dim), dtype=torch.float32)
        mean_square_grad = None if mean_square is None else mean_square.new_zeros(mean_square.shape)
        launch(grad, call.x, call.cos, call.sin, weight, mean_square, x_grad, sums, mean_square_grad)
        grads = [x_grad]
        if sums is not None and weight is not None:
            grads.append(sums.sum((0, 1) if norm == "head" else 0).flatten().to(weight.dtype))
        return grads if mean_square_grad is None else [*grads, mean_square_grad]

    return run
