"""Flash attention's inner loop: the online softmax over one run of keys.

Scores are in base 2, since exp2 is one instruction.
"""

from math import ceil, e, log2
from typing import NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels.rows import add_product, load_pieces

_HUGE_SCORE = tl.constexpr(2.0**26)


class KeyRun(NamedTuple):
    """Keys and values that lie at even steps in memory."""

    k: tl.tensor
    v: tl.tensor
    k_stride: tl.tensor
    v_stride: tl.tensor
    unmasked: tl.tensor  # how many of them every query of the tile sees
    length: tl.tensor  # how many some query sees
    limit: tl.tensor  # how many each query sees


class Scale(NamedTuple):
    """The loop's FMA scales a score and subtracts the highest, which was rounded after scaling. So the top score's
    exponent is that rounding error and not 0, which overflows once scores are huge. Such a row takes a power of two
    for its scale, which rounds nothing. That sharpens its softmax by less than the scores' own rounding blurs it."""

    exact: float
    power_of_2: float

    @classmethod
    def of(cls, scale: float) -> "Scale":
        exact = max(abs(scale) * log2(e), 2.0**-120)  # a masked score of -inf must stay so
        return cls(exact, 2.0 ** ceil(log2(exact)))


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
    run: KeyRun,
    first_tile: tl.tensor,
    end_tile: tl.tensor,
    scale: Scale,
    KEYS: tl.constexpr,
    MASKED_KEYS: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Fold these tiles of a run into the state: with no mask as far as all queries see, and then with one."""
    start = tl.maximum(first_tile, 0) * KEYS
    end = tl.minimum(end_tile * KEYS, run.length)
    middle = tl.maximum(start, tl.minimum(end_tile, run.unmasked // KEYS) * KEYS)
    state = _fold(state, q, run, start, middle, scale, KEYS, PIECES, PRECISION, False)
    return _fold(state, q, run, middle, end, scale, MASKED_KEYS, PIECES, PRECISION, True)


@triton.jit
def _fold(
    state: tl.tuple,
    q: tl.tuple,
    run: KeyRun,
    start: tl.tensor,
    end: tl.tensor,
    scale: Scale,
    KEYS: tl.constexpr,
    PIECES: tl.constexpr,
    PRECISION: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    weighted, highest, total = state
    key = tl.arange(0, KEYS)
    k_rows = run.k + key[:, None] * run.k_stride
    v_rows = run.v + key[:, None] * run.v_stride
    # Pipelining the masked loop too makes ptxas serialise the wgmma of both.
    for first in tl.range(start, end, KEYS, num_stages=1 if MASKED else None):
        # Rows past the end are not loaded: a stale NaN would survive a weight of 0.
        present = (key < end - first)[:, None] if MASKED else tl.full((KEYS, 1), True, tl.int1)
        keys = load_pieces(k_rows + first * run.k_stride, present, PIECES)
        scores = tl.dot(q[0], tl.trans(keys[0]), input_precision=PRECISION)
        for i in tl.static_range(1, len(PIECES)):
            scores = tl.dot(q[i], tl.trans(keys[i]), scores, input_precision=PRECISION)
        if MASKED:
            scores = tl.where(key[None, :] < (tl.minimum(run.limit, end) - first)[:, None], scores, float("-inf"))

        # Scaling the maximum instead of the scores leaves one FMA per score. It needs a positive scale.
        top = tl.max(scores, axis=1)
        new_highest = tl.maximum(highest, top * _scale_near(top * scale.exact, scale))
        base = new_highest
        if MASKED:
            base = tl.where(new_highest == float("-inf"), 0.0, new_highest)  # a query that has seen no key yet
        weights = tl.exp2(tl.fma(scores, _scale_near(base, scale)[:, None], -base[:, None]))
        decay = tl.exp2(highest - base)
        highest = new_highest
        total = total * decay + tl.sum(weights, axis=1)

        values = load_pieces(v_rows + first * run.v_stride, present, PIECES)
        rounded = weights.to(run.v.dtype.element_ty)
        updated: tl.tuple = ()
        for i in tl.static_range(len(PIECES)):
            updated += (add_product(weighted[i] * decay[:, None], rounded, values[i], PRECISION),)
        weighted = updated
    return weighted, highest, total


@triton.jit
def _scale_near(scaled_score: tl.tensor, scale: Scale) -> tl.tensor:
    return tl.where(tl.abs(scaled_score) < _HUGE_SCORE, scale.exact, scale.power_of_2)
