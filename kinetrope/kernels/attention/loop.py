"""Flash attention's inner loop: the scores of one run of keys, a tile at a time, each handed to a step.

The forward's step is the online softmax, and the backward has its own. Scores are in base 2, since exp2 is one
instruction.
"""

from math import ceil, e, log2
from typing import NamedTuple

import triton
import triton.language as tl

from kinetrope.kernels.rows import Pieces, add_product, load_pieces, scale_pieces

LOG2_E = tl.constexpr(log2(e))
_HUGE_SCORE = tl.constexpr(2.0**26)


class Form(NamedTuple):
    """What an attention kernel is compiled for."""

    kv_heads: int
    group: int  # query heads for each of those
    head_dim: int
    pieces: Pieces  # of a head
    queries: int  # of a tile, as are the next two
    keys: int
    masked_keys: int
    causal: bool
    negate: bool  # the loop takes no negative scale, so one side of the product takes its sign
    precision: str
    align: int
    bounded: bool = False  # no score is large, so the softmax needs no running maximum
    overlapped: bool = False  # see `_fold_overlapped`, or for the Hopper kernel `HopperTile`
    take_turns: bool = False  # see `HopperTile`
    past: str | None = None  # how `attend_8bit` reads keys of 8 bits
    wgmma: bool = False  # with such keys: whether products take their operands from shared memory
    half_sums: bool = False  # and whether a tile's weighted values are summed in float16
    headroom: int = 0  # the largest weight is 2 to this power
    emulated: int = 0  # see `_exp2`


class KeyRun(NamedTuple):
    """Keys and values that lie at even steps in memory."""

    k: tl.tensor
    v: tl.tensor
    k_stride: tl.tensor
    v_stride: tl.tensor
    unmasked: tl.tensor  # how many of them every query of the tile sees
    length: tl.tensor  # how many some query sees
    limit: tl.tensor  # the key before which each query stops
    floor: tl.tensor  # the key at which each starts, or None
    key_mask: tl.tensor  # or None


class Scale(NamedTuple):
    """The loop's FMA scales a score and subtracts the highest, which was rounded after scaling. So the top score's
    exponent is that rounding error and not 0, which overflows once scores are huge. Such a row takes a power of two
    for its scale, which rounds nothing. That sharpens its softmax by less than the scores' own rounding blurs it."""

    exact: float
    power_of_2: float
    before_cap: float | None  # with a soft cap, a score is the tanh of this times the product

    @classmethod
    def of(cls, scale: float, softcap: float | None = None) -> "Scale":
        exact = max(abs(softcap or scale) * log2(e), 2.0**-120)  # a masked score of -inf must stay so
        return cls(exact, 2.0 ** ceil(log2(exact)), None if softcap is None else abs(scale) / softcap)


class Query(NamedTuple):
    """A tile of queries."""

    pieces: tl.tuple
    first_row: tl.tensor  # in its sequence
    scale: Scale


@triton.jit
def attend(state: tl.tuple, q: Query, run: KeyRun, tiles: tl.tuple, STEP: tl.constexpr, FORM: tl.constexpr) -> tl.tuple:
    """Fold these tiles of a run into the state: with no mask as far as all queries see, and then with one."""
    start, end = tl.maximum(tiles[0], 0) * FORM.keys, tl.minimum(tiles[1] * FORM.keys, run.length)
    middle = tl.maximum(start, tl.minimum(tiles[1], run.unmasked // FORM.keys) * FORM.keys)
    if FORM.overlapped:
        state = _fold_overlapped(state, q, run, (start, middle), FORM)
    else:
        state = _fold(state, q, run, (start, middle), STEP, FORM, False)
    return _fold(state, q, run, (middle, end), STEP, FORM, True)


@triton.jit
def _fold(
    state: tl.tuple, q: Query, run: KeyRun, span: tl.tuple, STEP: tl.constexpr, FORM: tl.constexpr, MASKED: tl.constexpr
) -> tl.tuple:
    KEYS: tl.constexpr = FORM.masked_keys if MASKED else FORM.keys
    MAY_BE_BLIND: tl.constexpr = MASKED or run.key_mask is not None
    start, end = span
    key = tl.arange(0, KEYS)
    k_rows = run.k + key[:, None] * run.k_stride
    v_rows = run.v + key[:, None] * run.v_stride
    # Pipelining the masked loop too makes ptxas serialise the wgmma of both.
    for first in tl.range(start, end, KEYS, num_stages=1 if MASKED else None):
        # Rows that no query sees are not loaded: a stale NaN would survive a weight of 0.
        present = (key < end - first)[:, None] if MASKED else tl.full((KEYS, 1), True, tl.int1)
        if run.key_mask is not None:
            counts = tl.load(run.key_mask + first + key, mask=key < end - first, other=0) != 0
            present = counts[:, None]
        keys = load_pieces(k_rows + first * run.k_stride, present, FORM)
        scores = capped(row_products(q.pieces, keys, FORM), q.scale)
        if MASKED:
            scores = tl.where(key[None, :] < (tl.minimum(run.limit, end) - first)[:, None], scores, float("-inf"))
            if run.floor is not None:
                scores = tl.where(key[None, :] >= (run.floor - first)[:, None], scores, float("-inf"))
        if run.key_mask is not None:
            scores = tl.where(counts[None, :], scores, float("-inf"))
        state = STEP(state, scores, (keys, v_rows + first * run.v_stride, present), q.scale, FORM, MAY_BE_BLIND)
    return state


@triton.jit
def _fold_overlapped(state: tl.tuple, query: Query, run: KeyRun, span: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    """The forward over whole tiles, with each tile's product with v issued after the next tile's scores.

    A wgmma runs by itself until it is waited for, so the tensor cores then work while the softmax does. The two loops
    issue the same products in the same order, and differ in what they carry round: each form spills with the other's.
    """
    weighted, highest, total = state
    q, scale, start, end = query.pieces, query.scale, span[0], span[1]
    if start < end:
        scores = row_products(q, _load_tile(run.k, run.k_stride, start, FORM), FORM)
        if FORM.bounded:
            weights, _, _, total = weigh(scores, highest, total, scale, FORM, False)
            rounded = weights.to(q[0].dtype)
            for first in tl.range(start + FORM.keys, end, FORM.keys):
                scores = row_products(q, _load_tile(run.k, run.k_stride, first, FORM), FORM)
                values = _load_tile(run.v, run.v_stride, first - FORM.keys, FORM)
                weighted = add_products(weighted, rounded, values, FORM)
                weights, _, _, total = weigh(scores, highest, total, scale, FORM, False)
                rounded = weights.to(q[0].dtype)
            values = _load_tile(run.v, run.v_stride, end - FORM.keys, FORM)
            weighted = add_products(weighted, rounded, values, FORM)
        else:
            for first in tl.range(start, end, FORM.keys):
                weights, decay, highest, total = weigh(scores, highest, total, scale, FORM, False)
                rounded = weights.to(q[0].dtype)
                ahead = tl.minimum(first + FORM.keys, end - FORM.keys)  # the last step's scores go unused
                scores = row_products(q, _load_tile(run.k, run.k_stride, ahead, FORM), FORM)
                weighted = decayed(weighted, decay, FORM)
                weighted = add_products(weighted, rounded, _load_tile(run.v, run.v_stride, first, FORM), FORM)
    return weighted, highest, total


@triton.jit
def _load_tile(rows: tl.tensor, stride: tl.tensor, first: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    rows += tl.arange(0, FORM.keys)[:, None] * stride
    return load_pieces(rows + first * stride, tl.full((FORM.keys, 1), True, tl.int1), FORM)


@triton.jit
def row_products(a: tl.tuple, b: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """Each row of `a` times each row of `b`."""
    products = tl.dot(a[0], tl.trans(b[0]), input_precision=FORM.precision)
    for i in tl.static_range(1, len(a)):
        products = tl.dot(a[i], tl.trans(b[i]), products, input_precision=FORM.precision)
    return products


@triton.jit
def capped(products: tl.tensor, scale: Scale) -> tl.tensor:
    if scale.before_cap is not None:
        x = products * scale.before_cap
        # The cap multiplies the error, and the hardware's tanh has 11 bits. Near 0, where exp cancels, a series serves.
        square = x * x
        series = 62 / 2835 + square * (-1382 / 155925)
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * series))
        products = tl.where(square < 0.16, x + x * square * series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
    return products


@triton.jit
def zero_pieces(ROWS: tl.constexpr, PIECES: tl.constexpr) -> tl.tuple:
    zeros: tl.tuple = ()
    for i in tl.static_range(len(PIECES)):
        zeros += (tl.full((ROWS, PIECES[i][2]), 0, tl.float32),)
    return zeros


@triton.jit
def softmax_step(
    state: tl.tuple, scores: tl.tensor, tile: tl.tuple, scale: Scale, FORM: tl.constexpr, MAY_BE_BLIND: tl.constexpr
) -> tl.tuple:
    """The state is each query's weighted values, its highest score and the sum of its weights."""
    weighted, highest, total = state
    _, v_rows, present = tile
    weights, decay, highest, total = weigh(scores, highest, total, scale, FORM, MAY_BE_BLIND)
    values = load_pieces(v_rows, present, FORM)
    return add_products(decayed(weighted, decay, FORM), weights, values, FORM), highest, total


@triton.jit
def weigh(
    scores: tl.tensor,
    highest: tl.tensor,
    total: tl.tensor,
    scale: Scale,
    FORM: tl.constexpr,
    MAY_BE_BLIND: tl.constexpr,
    bias: tl.tensor = None,
) -> tl.tuple:
    """A tile's weights, the factor by which earlier ones shrink, and the new highest score and sum. A `bias` is to
    be added to all of a row's scores, which here costs no instruction."""
    if FORM.bounded:
        scaled = scores * scale.exact if bias is None else tl.fma(scores, scale.exact, (bias * scale.exact)[:, None])
        weights, decay = _exp2(scaled, FORM, MAY_BE_BLIND), tl.cast(1, tl.float32)
    else:
        # Scaling the maximum instead of the scores leaves one FMA per score. It needs a positive scale.
        top = tl.max(scores, axis=1) if bias is None else tl.max(scores, axis=1) + bias
        new_highest = tl.maximum(highest, top * _scale_near(top * scale.exact, scale) - FORM.headroom)
        base = new_highest
        if MAY_BE_BLIND:
            base = tl.where(new_highest == float("-inf"), 0.0, new_highest)  # a query that has seen no key yet
        factor = _scale_near(base, scale)
        shift = -base if bias is None else bias * factor - base
        weights = _exp2(tl.fma(scores, factor[:, None], shift[:, None]), FORM, MAY_BE_BLIND)
        decay, highest = tl.exp2(highest - base), new_highest
    return weights, decay, highest, total * decay + tl.sum(weights, axis=1)


@triton.jit
def _exp2(x: tl.tensor, FORM: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """At head size 64 the exponentials take as long as an H100's products. So `emulated` of every 8 can be a
    polynomial on the FMA units instead."""
    if FORM.emulated == 0 or MASKED:
        return tl.exp2(x)
    else:
        assembly: tl.constexpr = _exp2_assembly(FORM.emulated, not FORM.bounded)
        registers: tl.constexpr = "=f,=f,=f,=f,=f,=f,=f,=f,f,f,f,f,f,f,f,f"
        return tl.inline_asm_elementwise(assembly, registers, [x], dtype=tl.float32, is_pure=True, pack=8)


@triton.constexpr_function
def _exp2_assembly(emulated: int, clamp: bool) -> str:
    """2^x = 2^round(x) · p(x − round(x)), with a cubic p that is within 8e-5. Adding 1.5 · 2²³ + 127 leaves the
    first factor's exponent in the low bits. It multiplies p, since adding it to p's bits would lose a NaN."""
    lines = []
    for i in range(8):
        if i not in (1, 5, 3, 7)[:emulated]:
            lines += [f"ex2.approx.ftz.f32 ${i}, ${8 + i};"]
            continue
        lines += [
            f"max.NaN.f32 x, ${8 + i}, 0fC2FE0000;" if clamp else f"mov.f32 x, ${8 + i};",  # at -127 it gives 0
            "add.rn.f32 t, x, 0f4B40007F; sub.rn.f32 f, t, 0f4B40007F; sub.rn.f32 f, x, f;",
            "fma.rn.f32 p, f, 0.05517167, 0.24261113; fma.rn.f32 p, p, f, 0.69326097; fma.rn.f32 p, p, f, 0.99992806;",
            f"mov.b32 bits, t; shl.b32 bits, bits, 23; mov.b32 t, bits; mul.f32 ${i}, p, t;",
        ]
    return f"{{ .reg .f32 x, t, f, p; .reg .b32 bits; {' '.join(lines)} }}"


@triton.jit
def decayed(weighted: tl.tuple, decay: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    if not FORM.bounded:
        weighted = scale_pieces(weighted, decay[:, None])
    return weighted


@triton.jit
def add_products(sums: tl.tuple, factors: tl.tensor, rows: tl.tuple, FORM: tl.constexpr) -> tl.tuple:
    rounded = factors.to(rows[0].dtype)
    updated: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        updated += (add_product(sums[i], rounded, rows[i], tl.constexpr(FORM.precision)),)
    return updated


@triton.jit
def log_sum_exp(highest: tl.tensor, total: tl.tensor, scale: Scale) -> tl.tensor:
    """The natural log of the softmax's sum, at the exact scale."""
    exact = tl.where(tl.abs(highest) < _HUGE_SCORE, highest, highest / scale.power_of_2 * scale.exact)
    return (exact + tl.log2(total)) * (1 / LOG2_E)


@triton.jit
def _scale_near(scaled_score: tl.tensor, scale: Scale) -> tl.tensor:
    return tl.where(tl.abs(scaled_score) < _HUGE_SCORE, scale.exact, scale.power_of_2)
