"""Attention whose keys are split among programs, as in flash decoding: a second launch merges their results."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels.attention_loop import Scale, log_sum_exp
from kinetrope.kernels.rows import load_pieces, store_pieces, whole
from kinetrope.kernels.runtime.calls import AttentionCall, getter, tensor_names
from kinetrope.kernels.runtime.launch import Allocator, Plan, Runner, allocator, current_target, prepare
from kinetrope.kernels.runtime.tiles import VECTOR, ceil_div, power_of_2_above


@triton.jit(do_not_specialize=["rows", "splits"])
def attention_merge_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    scale: Scale,
    HEAD_DIM: tl.constexpr,
    PIECES: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average the splits' outputs, each weighted by its share of the softmax.

    `parts` holds those outputs, then the log of each one's total weight, which is -inf for a split with no keys.
    """
    log_totals = parts + splits.to(tl.int64) * rows * HEAD_DIM
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    weighted = tl.full((ROWS, PIECES[0][2]), 0, tl.float32)
    highest = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, splits, SPLITS):
        # Several splits a step, so that their loads are in flight together.
        split = first + tl.arange(0, SPLITS).to(tl.int64)[:, None, None]
        part = split * rows + row
        valid = (split < splits) & (row < rows)
        log_total = tl.load(log_totals + part, mask=valid, other=float("-inf"))
        new_highest = tl.maximum(highest, tl.max(log_total, axis=0))
        base = tl.where(new_highest == float("-inf"), 0.0, new_highest)
        weights = tl.exp2(log_total - base)
        decay = tl.exp2(highest - base)
        weighted = weighted * decay + tl.sum(load_pieces(parts + part * HEAD_DIM, valid, PIECES)[0] * weights, axis=0)
        total = total * decay + tl.sum(weights, axis=0)
        highest = new_highest
    store_pieces(out + row * HEAD_DIM, (weighted / tl.where(total == 0, 1.0, total),), row < rows, PIECES)
    if out_lse is not None:
        tl.store(out_lse + row, log_sum_exp(highest, total, scale), mask=row < rows)


def plan_split(
    launch: Runner, call: AttentionCall, splits: int, scale: Scale, new_output: Allocator, new_lse: Allocator | None
) -> Plan:
    q, tensors = call.q, getter(tensor_names(AttentionCall))
    target = current_target(q.device)
    rows, head_dim = q.shape[:-1].numel(), q.shape[-1]
    rows_per_program = max(1, target.warp_size * VECTOR // power_of_2_above(head_dim))
    merge = prepare(
        attention_merge_kernel,
        q.device,
        ceil_div(rows, rows_per_program),
        warps=1,  # there are few rows, or the keys would not have been split
        rows=rows,
        splits=splits,
        scale=None if new_lse is None else scale,
        HEAD_DIM=head_dim,
        PIECES=whole(head_dim),
        ROWS=rows_per_program,
        SPLITS=8,
    )
    new_parts = allocator(q, [splits * rows * (head_dim + 1)], dtype=torch.float32)

    def run(call: AttentionCall) -> list[Tensor]:
        parts, out, lse = new_parts(), new_output(), new_lse and new_lse()
        launch(*tensors(call), parts, None)
        merge(parts, out, lse)
        return [out] if lse is None else [out, lse]

    return run
