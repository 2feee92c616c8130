"""Attention over a ring's past and a call's own frames."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import kernels
from kinetrope.ops._checks import check_int
from kinetrope.ops._dispatch import Op, differentiate_by_recomputing, fresh_like, uses_tf32
from kinetrope.ops._ring import RingKV
from kinetrope.ops._ring_append import check_frames, check_stream_values
from kinetrope.ops._ring_slots import frames_by_slot, locate_streams, read_streams, slot_runs
from kinetrope.ops._sdpa import (
    OPTIONS,
    causal_mask,
    check_attention,
    sdpa,
    sdpa_or_zeros,
)


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ring: RingKV,
    *,
    extra: int = 0,
    stream_ids: Tensor | None = None,
    scale: float | None = None,
    causal_block: int | None = None,
) -> Tensor:
    """`attention` over k and v and the frames of `ring` that are visible. The ring is read in place, and not changed.

    Args:
        q: `[B,Sq,H,D]`.
        k, v: `[B,Sk,Hk,D]` in the ring's dtype: from 1 to `window − sink` whole frames, then `extra` tokens.
        extra: how many tokens belong to no frame, such as actions or state.
        stream_ids: `[B]`, each row's stream. `RingKV` says which frames it sees.
        causal_block: limits which of k's tokens a query sees, as in `attention`. It hides none of the past.
    """
    if not isinstance(ring, RingKV):
        raise TypeError(f"ring must be a RingKV, got {type(ring).__name__}")
    tensors = (q, k, v, ring._keys, ring._values, ring._clock, stream_ids)
    return _RING_ATTENTION(tensors, (scale, causal_block, uses_tf32(q), extra, *ring._geometry))[0]


def _twin(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    clock: Tensor,
    stream_ids: Tensor | None,
    scale: float | None,
    causal_block: int | None,
    tf32: bool,
    extra: int,
    window: int,
    frame_tokens: int,
    sink: int,
    dilation: int,
) -> list[Tensor]:
    slots, reach = keys.shape[2] // frame_tokens, window - sink - (k.shape[1] - extra) // frame_tokens
    own = None
    if causal_block is not None and q.shape[1] > 1:
        own = causal_mask(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], causal_block, q.device)

    if runs := read_streams(clock, stream_ids, q.shape[0]):
        outputs = []
        for row, stream, rows, now in runs:
            sinks = slot_runs(0, min(now, sink), slots, sink, dilation)
            spans = [
                (first * frame_tokens, end * frame_tokens)
                for _, first, end in (*sinks, *slot_runs(max(now - reach, sink), now, slots, sink, dilation))
            ]
            # Joined with the heads outermost, as the ring lies and as SDPA reads best.
            all_k, all_v = (
                torch.cat(
                    [*(past[stream : stream + rows, :, a:b] for a, b in spans), new[row : row + rows].transpose(1, 2)],
                    2,
                ).transpose(1, 2)
                for past, new in ((keys, k), (values, v))
            )
            if own is None:
                outputs.append(sdpa(q[row : row + rows], all_k, all_v, scale))
            else:
                mask = F.pad(own, (all_k.shape[1] - k.shape[1], 0), value=True)
                outputs.append(sdpa_or_zeros(q[row : row + rows], all_k, all_v, scale, mask))
        return [outputs[0] if len(outputs) == 1 else torch.cat(outputs)]

    # The clocks cannot be read, so all slots take part, masked. Stale ones are zeroed too, since 0 × NaN is NaN.
    ids, clocks, _ = locate_streams(clock, stream_ids, q.shape[0])
    frames = frames_by_slot(clocks, slots, sink, dilation)
    visible = (frames >= 0) & ((frames < sink) | (frames >= clocks[:, None] - reach))
    seen = visible[:, :, None].expand(-1, -1, frame_tokens).flatten(1)
    all_k, all_v = (
        torch.cat([past[ids].masked_fill(~seen[:, None, :, None], 0), new.transpose(1, 2)], 2).transpose(1, 2)
        for past, new in ((keys, k), (values, v))
    )
    mask = F.pad(seen[:, None], (0, k.shape[1]), value=True)
    if own is None:
        return [sdpa(q, all_k, all_v, scale, mask)]
    return [sdpa_or_zeros(q, all_k, all_v, scale, mask & F.pad(own, (keys.shape[2], 0), value=True))]


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    clock: Tensor,
    stream_ids: Tensor | None,
    *options: Any,
) -> None:
    scale, causal_block, _, extra, window, frame_tokens, sink, _ = options
    check_attention(q, k, v, scale, causal_block, "B,S,H,D")
    check_frames(k, v, keys, stream_ids)
    check_int("extra", extra, least=0)
    framed = k.shape[1] - extra
    if framed % frame_tokens or not 1 <= framed // frame_tokens <= window - sink:
        raise ValueError(
            f"k must hold from 1 to {window - sink} whole frames of {frame_tokens} tokens and then extra={extra}, "
            f"got {k.shape[1]} tokens"
        )


_RING_ATTENTION = Op(
    "ring_attention",
    "Tensor q, Tensor k, Tensor v, Tensor keys, Tensor values, Tensor clock, Tensor? stream_ids",
    f"{OPTIONS}, SymInt extra, SymInt window, SymInt frame_tokens, SymInt sink, SymInt dilation",
    planner=lambda: kernels.attention.plan_ring,
    fake=lambda q, *rest: fresh_like(q),
    twin=_twin,
    check=_check,
    check_values=lambda q, k, v, keys, values, clock, ids, *options: check_stream_values(ids, len(clock)),
)
differentiate_by_recomputing(_RING_ATTENTION, _twin, tensors=7)
