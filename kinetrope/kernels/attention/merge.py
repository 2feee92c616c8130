"""Attention whose keys are split among programs, as in flash decoding: a second launch merges their results.

Each such program writes a *part*: its tile's outputs in float32, and then the log of each row's total weight, which is
-inf if it had no keys.
"""

from typing import Any

import triton
import triton.language as tl

from kinetrope.kernels.attention.call import AttentionCall
from kinetrope.kernels.attention.keys import find_queries, output_rows, query_rows
from kinetrope.kernels.attention.loop import Scale, log_sum_exp
from kinetrope.kernels.rows import load_pieces, store_pieces, whole
from kinetrope.runtime import VECTOR, Runner, ceil_div, current_target, power_of_2_above, prepare
from kinetrope.runtime.tiles import KeySplit


@triton.jit
def find_work(
    cu_seqlens: tl.tuple, lengths: tl.tuple, grid: tl.tuple, SPLIT: tl.constexpr, FORM: tl.constexpr
) -> tl.tuple:
    """A forward program's sequence, its first row there, its part, and which split it is of how many.

    The whole tiles of all samples come first, and their part is negative. `whole` counts one sample's.
    """
    # Programs that run together read the same keys, so L2 serves all but the first.
    tiles, whole, splits = grid
    tile, part, split = tl.program_id(0), tl.cast(-1, tl.int32), (tl.cast(0, tl.int32), tl.cast(1, tl.int32))
    if SPLIT:
        samples, of_a_sample = lengths[0] if cu_seqlens[0] is None else 1, tiles * FORM.kv_heads
        first = 0 if whole is None else whole
        part, others = tl.program_id(0) - samples * first, of_a_sample - first
        later = tl.maximum(part, 0)
        tile, number = later // others // splits * of_a_sample + first + later % others, later // others % splits
        if whole is not None:
            tile = tl.where(part < 0, tl.program_id(0) // whole * of_a_sample + tl.program_id(0) % whole, tile)
            splits = tl.where(part < 0, 1, splits)
        split = number, splits
    sequence, first_row = find_queries(cu_seqlens, lengths, tile % tiles, tile // tiles, FORM)
    return sequence, first_row, part, split


@triton.jit(
    do_not_specialize=["samples", "q_tokens", "tiles", "others", "splits", "blocks"],
    do_not_specialize_on_alignment=["cu_seqlens"],
)
def attention_merge_kernel(
    parts: tl.tensor,
    cu_seqlens: tl.tensor,
    out: tl.tensor,
    out_lse: tl.tensor,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    tiles: tl.tensor,
    others: tl.tensor,
    splits: tl.tensor,
    blocks: tl.tensor,
    scale: Scale,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average the parts of one of a tile's `blocks` of rows, each weighted by its share of the softmax."""
    PIECES: tl.constexpr = FORM.pieces
    block, other = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    sample, other = other // others, other % others
    tile = (sample + 1) * tiles * FORM.kv_heads - others + other
    spans, lengths = (cu_seqlens, cu_seqlens), (samples, q_tokens, q_tokens)
    sequence, first_row = find_queries(spans, lengths, tile % tiles, tile // tiles, FORM)
    rows = query_rows(sequence, first_row + block * ROWS + tl.arange(0, ROWS), FORM)
    row, exists = block * ROWS + tl.arange(0, ROWS)[:, None], rows[2][:, None]

    weighted = tl.full((ROWS, PIECES[0][2]), 0, tl.float32)
    highest = tl.full((ROWS, 1), float("-inf"), tl.float32)
    total = tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, splits, SPLITS):
        # Several splits a step, so that their loads are in flight together.
        split = first + tl.arange(0, SPLITS).to(tl.int64)[:, None, None]
        part = parts + ((sample * splits + split) * others + other) * (FORM.queries * (FORM.head_dim + 1))
        valid = (split < splits) & exists
        log_total = tl.load(part + FORM.queries * FORM.head_dim + row, mask=valid, other=float("-inf"))
        new_highest = tl.maximum(highest, tl.max(log_total, axis=0))
        base = tl.where(new_highest == float("-inf"), 0.0, new_highest)
        weights = tl.exp2(log_total - base)
        decay = tl.exp2(highest - base)
        outputs = load_pieces(part + row * FORM.head_dim, valid, PIECES)[0]
        weighted = weighted * decay + tl.sum(outputs * weights, axis=0)
        total = total * decay + tl.sum(weights, axis=0)
        highest = new_highest
    place = output_rows(sequence, rows, q_tokens, FORM)[:, None]
    store_pieces(out + place * FORM.head_dim, (weighted / tl.where(total == 0, 1.0, total),), exists, PIECES)
    if out_lse is not None:
        tl.store(out_lse + place, log_sum_exp(highest, total, scale), mask=exists)


def prepare_merge(call: AttentionCall, arguments: dict[str, Any], split: KeySplit) -> Runner:
    """`arguments` are those of the launch that writes the parts."""
    q, form = call.q, arguments["FORM"]
    split_tiles = split.others * (len(q) if call.cu_seqlens is None else 1)
    rows = min(max(1, current_target(q.device).warp_size * VECTOR // power_of_2_above(form.head_dim)), form.queries)
    blocks = ceil_div(min(form.queries, q.shape[-3] * form.group), rows)
    sizes: Any = {name: arguments[name] for name in ("samples", "q_tokens", "tiles", "splits")}
    sizes |= {"others": split.others, "blocks": blocks, "scale": arguments["scale"] if call.return_lse else None}
    sizes |= {"FORM": form._replace(pieces=whole(form.head_dim)), "ROWS": rows, "SPLITS": 8}
    # There are few rows, or the keys would not have been split.
    return prepare(attention_merge_kernel, q.device, split_tiles * blocks, warps=1, **sizes)
