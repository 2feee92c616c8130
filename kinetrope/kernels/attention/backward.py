"""Flash attention's backward. It recomputes the probabilities, a tile at a time, from the forward's log-sum-exp.

One kernel walks the keys as the forward does, for q's gradient. A second takes a tile of keys and walks the queries
that see them, for the gradients of k and v. No two programs add to one place, so results repeat bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kinetrope.kernels import rows as row_ops
from kinetrope.kernels.attention import keys as walk
from kinetrope.kernels.attention.forward import NO_WINDOW, count_tiles, find_work, scale_of, shared_arguments
from kinetrope.kernels.attention.keys import Inputs, Own, Ring, Sequence, Storage, Window, load_rows, with_sign
from kinetrope.kernels.attention.loop import LOG2_E, Query, Scale, add_products, capped, row_products, zero_pieces
from kinetrope.kernels.attention.tiles import backward_tiles
from kinetrope.kernels.ring.call import Slots
from kinetrope.kernels.rows import cast_pieces, clamp, head_offsets, load_pieces, scale_pieces, store_pieces
from kinetrope.runtime import Plan, allocator, current_target, prepare


@triton.jit
def _score_gradients(
    scores: tl.tensor, weight_grads: tl.tensor, log_total: tl.tensor, delta: tl.tensor, scale: Scale
) -> tl.tuple:
    """The probabilities, and the gradients of the scaled products. A hidden score is -inf."""
    # No probability exceeds 1, whatever the rounding of a huge log-sum-exp.
    weights = tl.exp2(tl.minimum(tl.fma(scores, scale.exact, -log_total), 0.0, propagate_nan=tl.PropagateNan.ALL))
    grads = weights * (weight_grads - delta)
    if scale.before_cap is not None:
        grads *= tl.maximum(1 - scores * scores, 0.0)
    return weights, grads


@triton.jit
def _load_log_total(lse: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """In base 2, and +inf for a row that has no keys or does not exist, whose probabilities are then all 0."""
    natural = tl.load(lse, mask=valid, other=float("-inf"))
    return tl.where(natural == float("-inf"), float("inf"), natural * LOG2_E)


@triton.jit
def _q_gradient_step(
    state: tl.tuple, scores: tl.tensor, tile: tl.tuple, scale: Scale, FORM: tl.constexpr, MAY_BE_BLIND: tl.constexpr
) -> tl.tuple:
    q_grad, grad, log_total, delta = state
    keys, v_rows, present = tile
    weight_grads = row_products(grad, load_pieces(v_rows, present, FORM), FORM)
    _, grads = _score_gradients(scores, weight_grads, log_total[:, None], delta[:, None], scale)
    return add_products(q_grad, grads, keys, FORM), grad, log_total, delta


@triton.jit(**walk.UNSPECIALISED)
def attention_q_gradient_kernel(
    inputs: Inputs,
    storage: Storage,
    key_mask: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    stream_ids: tl.tensor,
    at: tl.tensor,
    result: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    lse_grad: tl.tensor,
    out_q_grad: tl.tensor,
    out_sink_q_grad: tl.tensor,
    out_delta: tl.tensor,
    strides: tl.tuple,
    mask_stride: tl.tensor,
    slots: Slots,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    k_tokens: tl.tensor,
    tiles: tl.tensor,
    lookback: tl.tensor,
    causal_block: tl.tensor,
    window: Window,
    scale: Scale,
    gain: tl.float32,
    FORM: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    """It also stores delta: what the softmax takes from the gradient of each of a row's probabilities."""
    batch = cu_seqlens_q, cu_seqlens_k, samples, q_tokens, k_tokens
    sequence, first_row, _, whole = find_work(batch, (tiles, None, None), False, FORM)
    rows = walk.query_rows(sequence, first_row + tl.arange(0, FORM.queries), FORM)
    row, valid = walk.output_rows(sequence, rows, q_tokens, FORM), rows[2]
    place = row[:, None] * FORM.head_dim

    grad_tile = load_rows(grad, strides.grad, sequence, rows, FORM)
    results = cast_pieces(load_pieces(result + place, valid[:, None], FORM), tl.float32)
    products = row_ops.multiply_pieces(cast_pieces(grad_tile, tl.float32), results)
    delta = tl.sum(row_ops.sum_channels(products), axis=1)
    delta -= tl.load(lse_grad + row, mask=valid, other=0.0)
    tl.store(out_delta + row, delta, mask=valid)
    state = zero_pieces(FORM.queries, PIECES), grad_tile, _load_log_total(lse + row, valid), delta

    past = None
    if slots is not None:
        past = walk.find_past(Ring(storage, slots, stream_ids, at, lookback), sequence, inputs.sink_q is not None, FORM)
        gain = tl.where(past.lost, float("nan"), gain)
        if inputs.sink_q is not None:
            q = Query(with_sign(load_rows(inputs.sink_q, strides.sink_q, sequence, rows, FORM), FORM), first_row, scale)
            zero = tl.zeros((), tl.int32)
            sinks, sink_tiles = (zero, past.apart), (zero, tl.cdiv(past.apart, FORM.keys))
            found = walk.attend_past(state, q, past, sinks, sink_tiles, _q_gradient_step, FORM)
            store_pieces(out_sink_q_grad + place, scale_pieces(found[0], gain), valid[:, None], FORM)
    q = Query(with_sign(load_rows(inputs.q, strides.q, sequence, rows, FORM), FORM), first_row, scale)
    own = Own(inputs, strides, sequence, causal_block, window, key_mask, mask_stride)
    state = walk.attend_all(state, q, own, past, whole, _q_gradient_step, FORM)
    store_pieces(out_q_grad + place, scale_pieces(state[0], gain), valid[:, None], FORM)


@triton.jit
def _seen_by(key: tl.tensor, sequence: Sequence, causal_block: tl.tensor, window: Window) -> tl.tuple:
    """The first query that sees a key, and the query before which that ends."""
    key, shift = key.to(tl.int64), sequence.keys - sequence.queries
    first = walk.round_down(key - window.lookahead, causal_block) - shift
    end = tl.where(key < window.sink, sequence.queries, walk.round_down(key + window.recent, causal_block) - shift)
    return clamp(first, sequence.queries).to(tl.int32), clamp(end, sequence.queries).to(tl.int32)


@triton.jit(**walk.UNSPECIALISED)
def attention_kv_gradient_kernel(
    inputs: Inputs,
    key_mask: tl.tensor,
    cu_seqlens_q: tl.tensor,
    cu_seqlens_k: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    delta: tl.tensor,
    out_k_grad: tl.tensor,
    out_v_grad: tl.tensor,
    strides: tl.tuple,
    mask_stride: tl.tensor,
    samples: tl.tensor,
    q_tokens: tl.tensor,
    k_tokens: tl.tensor,
    tiles: tl.tensor,
    causal_block: tl.tensor,
    window: Window,
    scale: Scale,
    gain: tl.float32,
    FORM: tl.constexpr,
    SWAPPED: tl.constexpr,  # FORM with keys in the place of queries, so that it finds its tile as the others do
    PIECES: tl.constexpr,
) -> None:
    """A ring's past is constant, so this kernel knows only the call's own keys. A group's heads sum in float32."""
    batch = cu_seqlens_k, cu_seqlens_q, samples, k_tokens, q_tokens
    swapped, first_in_tile, _, _ = find_work(batch, (tiles, None, None), False, SWAPPED)
    sample, kv_head, first_key, keys, first_query, queries = swapped
    sequence = Sequence(sample, kv_head, first_query, queries, first_key, keys)

    key = first_in_tile + tl.arange(0, FORM.keys)
    exists = key < keys
    counts = exists
    if key_mask is not None:
        counts = tl.load(key_mask + sample * mask_stride + key, mask=exists, other=0) != 0
    k = inputs.k + head_offsets(strides.k, sample, (first_key + key)[:, None], kv_head, FORM.align)
    v = inputs.v + head_offsets(strides.v, sample, (first_key + key)[:, None], kv_head, FORM.align)
    k_tile, v_tile = with_sign(load_pieces(k, counts[:, None], FORM), FORM), load_pieces(v, counts[:, None], FORM)

    start, end = tl.zeros((), tl.int32), queries
    if FORM.causal:
        firsts, ends = _seen_by(key, sequence, causal_block, window)
        start, end = tl.min(firsts), tl.max(tl.where(counts, ends, 0))
    k_grad, v_grad = zero_pieces(FORM.keys, PIECES), zero_pieces(FORM.keys, PIECES)
    for first_row in range(start * FORM.group, end * FORM.group, FORM.queries):
        rows = walk.query_rows(sequence, first_row + tl.arange(0, FORM.queries), FORM)
        token, head, valid = rows
        row = (sample * q_tokens + first_query + token) * (FORM.kv_heads * FORM.group) + head
        q_tile = load_rows(inputs.q, strides.q, sequence, rows, FORM)
        grad_tile = load_rows(grad, strides.grad, sequence, rows, FORM)
        # Keys by queries, so that both sums take their left operand from registers.
        scores = capped(row_products(k_tile, q_tile, FORM), scale)
        if FORM.causal:
            sees = (token[None, :] >= firsts[:, None]) & (token[None, :] < ends[:, None])
            scores = tl.where(sees, scores, float("-inf"))
        log_total, row_delta = _load_log_total(lse + row, valid), tl.load(delta + row, mask=valid, other=0.0)
        weight_grads = row_products(v_tile, grad_tile, FORM)
        weights, grads = _score_gradients(scores, weight_grads, log_total[None, :], row_delta[None, :], scale)
        v_grad = add_products(v_grad, weights, grad_tile, FORM)
        k_grad = add_products(k_grad, grads, q_tile, FORM)

    place = ((sample * k_tokens + first_key + key) * FORM.kv_heads + kv_head)[:, None] * FORM.head_dim
    k_grad = [tl.where(counts[:, None], piece, 0.0) for piece in scale_pieces(k_grad, gain)]
    store_pieces(out_k_grad + place, k_grad, exists[:, None], FORM)
    store_pieces(out_v_grad + place, [tl.where(counts[:, None], x, 0.0) for x in v_grad], exists[:, None], FORM)


def plan_attention_backward(call: Any) -> Plan:
    q, k, target = call.q, call.k, current_target(call.q.device)
    q_tile, kv_tile = backward_tiles(target, q.dtype, q.shape[-1])
    gain: dict[str, Any] = {"gain": scale_of(call)}

    kv_heads, tiles = count_tiles(call, q.shape[-3] * q.shape[-2] // k.shape[-2], q_tile.queries)
    arguments = shared_arguments(call, q_tile, target, grad=call.grad) | gain
    programs = kv_heads * tiles if q.numel() else 0
    launch_q = prepare(attention_q_gradient_kernel, q.device, programs, **arguments, tiles=tiles)

    kv_heads, tiles = count_tiles(call, k.shape[-3], kv_tile.keys)
    arguments = shared_arguments(call, kv_tile, target, grad=call.grad) | gain
    del arguments["slots"], arguments["lookback"]
    arguments["window"] = arguments["window"] or NO_WINDOW
    arguments["SWAPPED"] = arguments["FORM"]._replace(group=1, queries=kv_tile.keys)
    programs = kv_heads * tiles if k.numel() else 0
    launch_kv = prepare(attention_kv_gradient_kernel, q.device, programs, **arguments, tiles=tiles)

    like_q, like_k, new_delta = allocator(q), allocator(k), allocator(q, q.shape[:-1], dtype=torch.float32)

    def run(call: Any) -> list[Tensor]:
        q_grad, k_grad, v_grad, delta = like_q(), like_k(), like_k(), new_delta()
        sink_q_grad = None if call.sink_q is None else like_q()
        tensors = walk.kernel_tensors(call)
        launch_q(*tensors, call.result, call.lse, call.grad, call.lse_grad, q_grad, sink_q_grad, delta)
        spans = call.cu_seqlens, call.cu_seqlens_k
        launch_kv(tensors[0], call.key_mask, *spans, call.lse, call.grad, delta, k_grad, v_grad)
        return [q_grad, k_grad, v_grad] if sink_q_grad is None else [q_grad, k_grad, v_grad, sink_q_grad]

    return run
