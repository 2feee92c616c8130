"""The Hopper kernel's inner loop over packed keys, at head size 128: scores in INT8, and weights and values in FP8."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kinetrope.kernels.attention.hopper.loop import ROWS, turn
from kinetrope.kernels.attention.hopper.pipes import CONSUMERS, KEYS, release, take
from kinetrope.kernels.attention.hopper.walk import Steps
from kinetrope.kernels.attention.loop import Scale, weigh

_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 32]))


@gluon.jit
def attend_8bit(
    pipes: tl.tuple,
    q: tl.tuple,
    packed: tl.tuple,
    steps: Steps,
    ME: gl.constexpr,
    FORM: gl.constexpr,
    TILE: gl.constexpr,
) -> tl.tuple:
    """As `attend`. `q` is the queries and their scales, and `packed` points at the scale of the first tile, at those
    of the whole tiles, by step, and at the values' units."""
    queries, q_scales = q[0], gl.convert_layout(q[1], gl.SliceLayout(1, _LAYOUT))
    place = gl.arange(0, KEYS, gl.SliceLayout(0, _LAYOUT))[None, :]
    weighted = gl.full([ROWS, KEYS], 0, gl.float32, _LAYOUT)
    total = gl.full([ROWS], 0, gl.float32, gl.SliceLayout(1, _LAYOUT))
    highest = total + float("-inf")
    if steps.count > 0:
        if ME == CONSUMERS - 1:
            turn("arrive", 0, TILE)
        scores = warpgroup_mma_wait(0, deps=[_issue(queries, take(pipes[0], 0), gl.int32)]).to(gl.float32)
        release(pipes[0], 0)
        scores = gl.where(place < KEYS - steps.empty, scores, float("-inf"))
        weights, decay, highest, total = _weigh(scores, highest, total, q_scales * gl.load(packed[0]), FORM)
        quads = _rounded(weights)
        for step in range(1, steps.count):
            values, keys, k_scale = take(pipes[1], step - 1), take(pipes[0], step), gl.load(packed[1] + step)
            turn("sync", ME, TILE)
            issued = _issue(queries, keys, gl.int32)
            pending = _issue(_operand(quads), values, gl.float32)
            turn("arrive", ME + 1, TILE)
            scores = warpgroup_mma_wait(1, deps=[issued]).to(gl.float32)
            release(pipes[0], step)
            weights, next_decay, highest, total = _weigh(scores, highest, total, q_scales * k_scale, FORM)
            if TILE.overlap:
                take(pipes[1], step - 1)  # as in the 16-bit loop
            in_tile, weights = warpgroup_mma_wait(0, deps=[pending, weights])
            release(pipes[1], step - 1)
            # FP8 tensor cores sum in some 14 bits and cut off the rest, which over thousands of keys would add up.
            weighted, decay, quads = weighted * decay[:, None] + in_tile, next_decay, _rounded(weights)
        pending = _issue(_operand(quads), take(pipes[1], steps.count - 1), gl.float32)
        weighted = weighted * decay[:, None] + warpgroup_mma_wait(0, deps=[pending])
        if ME == 0:
            turn("sync", 0, TILE)
    return (weighted * gl.load(packed[2] + place),), highest, total


@gluon.jit
def _issue(left: tl.tensor, right: tl.tuple, SUMS: gl.constexpr) -> tl.tensor:
    fresh = gl.full([ROWS, KEYS], 0, SUMS, _LAYOUT)
    return warpgroup_mma(left, right[0].permute((1, 0)), fresh, use_acc=False, is_async=True)


@gluon.jit
def _weigh(scores: tl.tensor, highest: tl.tensor, total: tl.tensor, scales: tl.tensor, FORM: gl.constexpr) -> tl.tuple:
    positive = scales + 2.0**-120  # a masked score of -inf must stay so
    return weigh(scores, highest, total, Scale(positive, positive, None), FORM, False)


@gluon.jit
def _rounded(weights: tl.tensor) -> tl.tensor:
    """Each four weights, in FP8, in the bits of the first. They stay in their thread, since v's keys are reordered."""
    weights = weights.reshape([ROWS, KEYS // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([ROWS, KEYS])
    weights = gl.convert_layout(weights, gl.DotOperandLayout(0, _LAYOUT, 4), assert_trivial=True)
    pairs: gl.constexpr = "cvt.rn.satfinite.e4m3x2.f32 a, $5, $4; cvt.rn.satfinite.e4m3x2.f32 b, $7, $6;"
    moves: gl.constexpr = "mov.b32 $0, {a, b}; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;"
    assembly: gl.constexpr = "{ .reg .b16 a, b; " + pairs + moves + " }"
    return gl.inline_asm_elementwise(assembly, "=r,=r,=r,=r,f,f,f,f", [weights], gl.int32, is_pure=False, pack=4)


@gluon.jit
def _operand(quads: tl.tensor) -> tl.tensor:
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r,r,r", [quads], gl.float8e4nv, is_pure=False, pack=4)
