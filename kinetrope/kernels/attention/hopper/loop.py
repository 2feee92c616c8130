"""The Hopper kernel's inner loops, for 16 bits and for 8, which each of two warpgroups runs for 64 queries.

They take turns on the tensor cores, so that one's softmax runs beside the other's products, as in FlashAttention-3.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from kinetrope.kernels.attention.hopper.pipes import CONSUMERS, KEYS, index_pieces, release, take
from kinetrope.kernels.attention.hopper.walk import Steps
from kinetrope.kernels.attention.loop import Scale, weigh

ROWS = gl.constexpr(64)  # of one warpgroup
# Of the products in 8 bits.
_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 32]))


class Work(NamedTuple):
    """What the two warpgroups are given."""

    pipes: tl.tuple  # of keys and of values
    q_tiles: tl.tuple  # each warpgroup's queries, and then any that meet the sinks
    queries: tl.tuple  # the kernel's `Queries`
    outputs: tl.tuple  # and its `Outputs`
    steps: Steps
    scale: Scale


@gluon.constexpr_function
def product_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, width, 16])


@gluon.jit
def attend(work: Work, lost: tl.tensor, ME: gl.constexpr, FORM: gl.constexpr, RUNS: gl.constexpr) -> tl.tuple:
    """Each query's weighted values, highest score and sum of weights."""
    pipes, q_tiles, steps, scale = work.pipes, work.q_tiles, work.steps, work.scale
    TO_SINK_Q: gl.constexpr = q_tiles[0].shape[0] - CONSUMERS
    EACH_ROW: gl.constexpr = gl.SliceLayout(1, product_layout(KEYS))
    weighted = [gl.full([ROWS, tile.shape[2]], 0, gl.float32, product_layout(tile.shape[2])) for tile in q_tiles]
    total = gl.where(lost, float("nan"), gl.full([ROWS], 0, gl.float32, EACH_ROW))
    highest = gl.full([ROWS], 0 if FORM.bounded else float("-inf"), gl.float32, EACH_ROW)
    if steps.count > 0:
        if ME == CONSUMERS - 1:
            turn("arrive", 0, FORM)
        q = index_pieces(q_tiles, ME + steps.starts_on_sinks.to(gl.int32) * TO_SINK_Q)
        scores = warpgroup_mma_wait(0, deps=[_issue_scores(q, take(pipes[0], 0), steps.empty & 255)])
        release(pipes[0], 0)
        weights, _, highest, total = weigh(scores, highest, total, scale, FORM, True)
        state, first_whole = (weighted, _packed(weights, q[0].dtype), highest, total), gl.to_tensor(1)
        if RUNS > 1:  # only the very first ragged tile can be the sinks'
            empty = steps.empty >> 8
            while empty != 0:
                state = _step(state, index_pieces(q_tiles, ME), work, first_whole, empty & 255, ME, FORM)
                empty, first_whole = empty >> 8, first_whole + 1
        for step in range(first_whole, steps.count):
            q = index_pieces(q_tiles, ME + (step < steps.sinks_end).to(gl.int32) * TO_SINK_Q)
            state = _step(state, q, work, step, None, ME, FORM)

        weighted, pairs, highest, total = state
        weighted, total = _wait_for_values(_issue_values(weighted, pairs, take(pipes[1], steps.count - 1)), total)
        if ME == 0:
            turn("sync", 0, FORM)  # takes the last turn, which nobody needs
    return weighted, highest, total


@gluon.jit
def _step(
    state: tl.tuple, q: tl.tuple, work: Work, step: tl.tensor, empty: tl.tensor, ME: gl.constexpr, FORM: gl.constexpr
) -> tl.tuple:
    """This tile's scores and softmax, beside the last tile's product with v."""
    weighted, pairs, highest, total = state
    pipes, scale = work.pipes, work.scale
    values, keys = take(pipes[1], step - 1), take(pipes[0], step)
    turn("sync", ME, FORM)
    scores = _issue_scores(q, keys, empty)
    pending = _issue_values(weighted, pairs, values)
    turn("arrive", ME + 1, FORM)
    scores = warpgroup_mma_wait(len(pending), deps=[scores])
    release(pipes[0], step)
    weights, decay, highest, total = weigh(scores, highest, total, scale, FORM, empty is not None)
    if FORM.overlapped:
        take(pipes[1], step - 1)  # passes at once, but ends a basic block: or ptxas lifts the wait above the softmax
    weighted, weights = _wait_for_values(pending, weights)
    release(pipes[1], step - 1)
    if not FORM.bounded:
        weighted = scale_rows(weighted, decay)
    return weighted, _packed(weights, q[0].dtype), highest, total


@gluon.jit
def _issue_scores(q: tl.tuple, keys: tl.tuple, empty: tl.tensor) -> tl.tensor:
    """A ragged tile's mask is what its sums start from. Applied to them afterwards, it would spill."""
    scores = gl.full([ROWS, KEYS], 0, gl.float32, product_layout(KEYS))
    if empty is not None:
        place = gl.arange(0, KEYS, gl.SliceLayout(0, product_layout(KEYS)))
        scores = gl.where(place[None, :] >= empty, scores, float("-inf"))
    for i in gl.static_range(len(q)):
        scores = warpgroup_mma(q[i], keys[i].permute((1, 0)), scores, use_acc=i > 0 or empty is not None, is_async=True)
    return scores


@gluon.jit
def _issue_values(weighted: tl.tuple, pairs: tl.tensor, values: tl.tuple) -> tl.tuple:
    """`pairs` are `_packed` weights."""
    rounded = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], values[0].dtype, is_pure=False, pack=2)
    pending: tl.tuple = ()
    for i in gl.static_range(len(values)):
        operand = gl.convert_layout(rounded, gl.DotOperandLayout(0, weighted[i].type.layout, 2), assert_trivial=True)
        pending += (warpgroup_mma(operand, values[i], weighted[i], is_async=True),)
    return pending


@gluon.jit
def _wait_for_values(pending: tl.tuple, weights: tl.tensor) -> tl.tuple:
    """The weights pass through the wait, so that they are worked out before it."""
    found = warpgroup_mma_wait(0, deps=pending + (weights,))
    return found[: len(pending)], found[len(pending)]


@gluon.jit
def _packed(weights: tl.tensor, DTYPE: gl.constexpr) -> tl.tensor:
    """Each two weights, rounded, in the bits of the first. As a 16-bit tensor they would go round the loop in halves of
    registers, at the cost of 64 PRMTs, and unrounded they would spill."""
    kind: gl.constexpr = "bf16x2" if DTYPE == gl.bfloat16 else "f16x2"
    assembly: gl.constexpr = "cvt.rn." + kind + ".f32 $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(assembly, "=r,=r,f,f", [weights], dtype=gl.int32, is_pure=False, pack=2)


@gluon.jit
def scale_rows(pieces: tl.tuple, factor: tl.tensor) -> tl.tuple:
    scaled: tl.tuple = ()
    for i in gl.static_range(len(pieces)):
        each_row = gl.convert_layout(factor, gl.SliceLayout(1, pieces[i].type.layout), assert_trivial=True)
        scaled += (pieces[i] * each_row[:, None],)
    return scaled


@gluon.constexpr_function
def _turn_assembly(verb: str, consumer: int) -> str:
    return f"bar.{verb} {10 + consumer}, 256; mov.u32 $0, 0;"  # Triton numbers its own barriers from 0


@gluon.jit
def turn(VERB: gl.constexpr, CONSUMER: gl.constexpr, FORM: gl.constexpr) -> None:
    """Wait for a warpgroup's turn with "sync", or give it with "arrive"."""
    if FORM.take_turns:
        assembly: gl.constexpr = _turn_assembly(VERB, CONSUMER % CONSUMERS)
        gl.inline_asm_elementwise(assembly, "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def attend_8bit(work: Work, q: tl.tuple, packed: tl.tuple, ME: gl.constexpr, FORM: gl.constexpr) -> tl.tuple:
    """As `attend`, over packed keys at head size 128: scores in INT8, and weights and values in FP8.

    `q` is the queries and their scales, and `packed` points at the scale of the first tile, at those of the whole
    tiles, by step, and at the values' units.
    """
    pipes, steps = work.pipes, work.steps
    queries, q_scales = q[0], gl.convert_layout(q[1], gl.SliceLayout(1, _LAYOUT))
    place = gl.arange(0, KEYS, gl.SliceLayout(0, _LAYOUT))[None, :]
    weighted = gl.full([ROWS, KEYS], 0, gl.float32, _LAYOUT)
    total = gl.full([ROWS], 0, gl.float32, gl.SliceLayout(1, _LAYOUT))
    highest = total + float("-inf")
    if steps.count > 0:
        if ME == CONSUMERS - 1:
            turn("arrive", 0, FORM)
        scores = warpgroup_mma_wait(0, deps=[_issue_8bit(queries, take(pipes[0], 0), gl.int32)]).to(gl.float32)
        release(pipes[0], 0)
        scores = gl.where(place < KEYS - steps.empty, scores, float("-inf"))
        weights, decay, highest, total = _weigh(scores, highest, total, q_scales * gl.load(packed[0]), FORM)
        quads = _rounded(weights)
        for step in range(1, steps.count):
            values, keys, k_scale = take(pipes[1], step - 1), take(pipes[0], step), gl.load(packed[1] + step)
            turn("sync", ME, FORM)
            issued = _issue_8bit(queries, keys, gl.int32)
            pending = _issue_8bit(_operand(quads), values, gl.float32)
            turn("arrive", ME + 1, FORM)
            scores = warpgroup_mma_wait(1, deps=[issued]).to(gl.float32)
            release(pipes[0], step)
            weights, next_decay, highest, total = _weigh(scores, highest, total, q_scales * k_scale, FORM)
            if FORM.overlapped:
                take(pipes[1], step - 1)  # as in the 16-bit loop
            in_tile, weights = warpgroup_mma_wait(0, deps=[pending, weights])
            release(pipes[1], step - 1)
            # FP8 tensor cores sum in some 14 bits and cut off the rest, which over thousands of keys would add up.
            weighted, decay, quads = weighted * decay[:, None] + in_tile, next_decay, _rounded(weights)
        pending = _issue_8bit(_operand(quads), take(pipes[1], steps.count - 1), gl.float32)
        weighted = weighted * decay[:, None] + warpgroup_mma_wait(0, deps=[pending])
        if ME == 0:
            turn("sync", 0, FORM)
    return (weighted * gl.load(packed[2] + place),), highest, total


@gluon.jit
def _issue_8bit(left: tl.tensor, right: tl.tuple, SUMS: gl.constexpr) -> tl.tensor:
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
