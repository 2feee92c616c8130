"""The gradient of `rope` for one of q and k: turn the gradient back, then go through the norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels import rows
from kinetrope.kernels.rope import forward
from kinetrope.kernels.rope.call import RopeBackwardCall
from kinetrope.runtime import INTERPRETER, Plan, current_target, prepare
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
    strides: tl.tuple,
    length: tl.tensor,
    eps: tl.float32,
    TILE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = TILE.pieces
    COVERED: tl.constexpr = FORM.head_dim * (TILE.heads if FORM.norm == "token" else 1)
    sample, first_token, head = forward.locate(tl.program_id(0), length, TILE)
    angles = forward.Angles(cos, sin, strides)
    weight_sums: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        weight_sums += (tl.full((TILE.token_block, TILE.head_block, PIECES[i][2]), 0, tl.float32),)

    for step in range(TILE.steps):
        token = first_token + step * TILE.token_block + tl.arange(0, TILE.token_block)[:, None, None]
        row = sample * length + token
        valid = (token < length) & (head < TILE.heads)
        g = rows.load_floats(grad + rows.head_offsets(strides.grad, sample, token, head, FORM.align), valid, TILE)
        g = forward.rotate(g, angles, (sample, token, head, valid), TILE, FORM, -1.0)

        if FORM.norm is not None:
            x = rows.load_floats(source + rows.head_offsets(strides.x, sample, token, head, FORM.align), valid, TILE)
            if mean_square is not None:
                mean = tl.load(mean_square + row, mask=token < length, other=1.0)
            else:
                mean = forward.sum_normalised(rows.multiply_pieces(x, x), FORM) * (1.0 / COVERED)
            # With eps = 0 a padding row would be 0 × inf, and spoil the sums.
            inverse_rms = tl.where(token < length, tl.rsqrt(mean + eps), 0.0)
            normalised = rows.scale_pieces(x, inverse_rms)
            if weight is not None:
                weight_sums = rows.add_pieces(weight_sums, rows.multiply_pieces(g, normalised))
                g = rows.multiply_pieces(g, forward.load_norm_weight(weight, head, valid, TILE, FORM))
            along = forward.sum_normalised(rows.multiply_pieces(g, normalised), FORM)
            if mean_square is not None:
                tl.store(out_mean_square_grad + row, -0.5 * inverse_rms * inverse_rms * along, mask=token < length)
            else:
                g = rows.add_pieces(g, rows.scale_pieces(normalised, along * (-1.0 / COVERED)))
            g = rows.scale_pieces(g, inverse_rms)
        rows.store_pieces(out_grad + (row * TILE.heads + head) * FORM.head_dim, g, valid, TILE)

    if weight is not None:
        totals = [tl.sum(sums, axis=0, keep_dims=True) for sums in weight_sums]
        part = sample * tl.cdiv(length, TILE.token_block * TILE.steps) + first_token // (TILE.token_block * TILE.steps)
        out_weight_sums += (part * TILE.heads + head) * FORM.head_dim
        rows.store_pieces(out_weight_sums, totals, head < TILE.heads, TILE)


def plan_rope_backward(call: RopeBackwardCall) -> Plan:
    """The plan returns the gradient of x, then those of `weight` and `mean_square` where they are given."""
    grad, x, norm, target = call.grad, call.x, call.norm, current_target(call.grad.device)
    heads, head_dim = grad.shape[-2:]
    pieces, pairing = forward.cut_head(head_dim, call.cos.shape[-1], call.interleaved)
    size, dense = builtin_row_tile(target, vectors=1), forward.has_dense_heads(grad, x)
    (tile,), warps = forward.tile_heads([grad], pieces, norm == "token", dense, size, target)
    tile = tile._replace(steps=1 if call.weight is None or target is INTERPRETER else _WEIGHT_STEPS)
    programs = tile.programs(grad)
    parts = programs // tile.head_tiles
    arguments = forward.form_arguments(call, grad, pairing, grad=grad, x=x)
    launch = prepare(rope_backward_kernel, grad.device, programs, warps, **arguments, TILE=tile)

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
