"""The online softmax: the inner loop of every attention, and merging the results of split keys.

Scores are in base 2, since exp2 is one instruction.
"""

import triton
import triton.language as tl

from kinetrope.kernels.rows import load_pieces, store_pieces


@triton.jit
def empty_state(QUERIES: tl.constexpr, PIECES: tl.constexpr) -> tl.tuple:
    """Each query's weighted values, its highest score and the sum of its weights, before any key."""
    weighted: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        weighted += (tl.full((QUERIES, PIECES[i][2]), 0, tl.float32),)
    return weighted, tl.full((QUERIES,), float("-inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)


@triton.jit
def attend(
    state: tl.tuple,
    q: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    limit: tl.tensor,
    scale: tl.tensor,
    KEYS: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold keys `start` to `end` into the state. Unless MASKED they are whole tiles that every query sees; if so,
    a query sees those below its `limit`."""
    weighted, highest, total = state
    key = tl.arange(0, KEYS)
    k_rows = k + key[:, None] * k_stride
    v_rows = v + key[:, None] * v_stride
    # Pipelining the masked loop too makes ptxas serialise the wgmma of both.
    for first in tl.range(start, end, KEYS, num_stages=1 if MASKED else None):
        # Rows past the end are not loaded: a stale NaN would survive a weight of 0.
        present = (key < end - first)[:, None] if MASKED else tl.full((KEYS, 1), True, tl.int1)
        keys = load_pieces(k_rows + first * k_stride, present, PIECES)
        scores = tl.dot(q[0], tl.trans(keys[0]), input_precision=PRECISION)
        for i in tl.static_range(1, len(PIECES)):
            scores = tl.dot(q[i], tl.trans(keys[i]), scores, input_precision=PRECISION)

        if MASKED:
            scores = tl.where(key[None, :] < (tl.minimum(limit, end) - first)[:, None], scores * scale, float("-inf"))
            new_highest = tl.maximum(highest, tl.max(scores, axis=1))
            base = tl.where(new_highest == float("-inf"), 0.0, new_highest)  # a query that has seen no key yet
            weights = tl.exp2(scores - base[:, None])
        else:
            # Scaling the maximum instead of the scores leaves one FMA per score. It needs a scale of 0 or more.
            new_highest = tl.maximum(highest, tl.max(scores, axis=1) * scale)
            base = new_highest
            weights = tl.exp2(scores * scale - base[:, None])
        decay = tl.exp2(highest - base)
        highest = new_highest
        total = total * decay + tl.sum(weights, axis=1)

        values = load_pieces(v_rows + first * v_stride, present, PIECES)
        rounded = weights.to(v.dtype.element_ty)
        updated: tl.tuple = ()
        for i in tl.static_range(len(PIECES)):
            updated += (tl.dot(rounded, values[i], weighted[i] * decay[:, None], input_precision=PRECISION),)
        weighted = updated
    return weighted, highest, total


@triton.jit(do_not_specialize=["rows", "splits"])
def attention_merge_kernel(
    parts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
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
