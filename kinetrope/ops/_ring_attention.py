"""Attention over a ring's past and a call's own frames."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import kernels
from kinetrope._checks import check_int, is_readable
from kinetrope.kernels.runtime.calls import AttentionCall
from kinetrope.ops._dispatch import Op, fresh_like, uses_tf32
from kinetrope.ops._ring import RingKV
from kinetrope.ops._ring_append import check_frames, check_streams
from kinetrope.ops._ring_slots import frames_by_slot, locate_streams, read_streams, slot_runs
from kinetrope.ops._routes import Routes, Vendor
from kinetrope.ops._sdpa import (
    causal_mask,
    check_attention,
    sdpa,
    sdpa_or_zeros,
    sdpa_over_parts,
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
    window, frame_tokens, sink, dilation = ring._geometry
    call = AttentionCall(
        q, k, v, scale, causal_block, uses_tf32(q),
        ring_k=ring._keys, ring_v=ring._values, clock=ring._clock, stream_ids=stream_ids,
        extra=extra, window=window, frame_tokens=frame_tokens, sink=sink, dilation=dilation,
    )  # fmt: skip
    return _RING_ATTENTION(call)[0]


def _own_mask(call: AttentionCall) -> Tensor | None:
    """Which of the call's own keys each query sees, if not all."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    if call.causal_block is None or queries <= 1 or call.causal_block >= keys >= queries:
        return None
    return causal_mask(queries, keys, keys - queries, call.causal_block, call.q.device)


def _runs(call: Any) -> Iterator[tuple[Tensor, list[Tensor], list[Tensor]]]:
    """For each run of streams at one clock: its q, and views [B,Hk,S,D] of the keys and values seen, its own last."""
    runs = read_streams(call.clock, call.stream_ids, call.q.shape[0]) or []
    tokens, sink = call.frame_tokens, call.sink
    slots, sizes = call.ring_k.shape[2] // tokens, [rows for _, _, rows, _ in runs]
    # One split: the gradient of each slice taken apart would be as large as the whole batch.
    parts = [[x] if len(runs) == 1 else x.split(sizes) for x in (call.q, call.k, call.v)]
    for (_, stream, rows, now), q, k, v in zip(runs, *parts, strict=True):
        spans: list[tuple[int, int]] = []
        for start, end in ((0, min(now, sink)), (max(now - call.lookback, sink), now)):
            spans += [(first, last) for _, first, last in slot_runs(start, end, slots, sink, call.dilation)]
        spans.sort()
        if len(spans) > 1 and spans[0][1] == spans[1][0]:  # softmax ignores the order of keys
            spans[:2] = [(spans[0][0], spans[1][1])]
        keys, values = (
            [*(_rows(past, stream, rows, a * tokens, b * tokens) for a, b in spans), new.transpose(1, 2)]
            for past, new in ((call.ring_k, k), (call.ring_v, v))
        )
        yield q, keys, values


def _rows(past: Tensor, stream: int, streams: int, start: int, end: int) -> Tensor:
    """`past[stream : stream + streams, :, start:end]`, in a third of the time."""
    (_, heads, _, head_dim), strides = past.shape, past.stride()
    offset = past.storage_offset() + stream * strides[0] + start * strides[2]
    return past.as_strided((streams, heads, end - start, head_dim), strides, offset)


def _is_readable(call: Any) -> bool:
    return call.q.numel() > 0 and is_readable(call.clock) and (call.stream_ids is None or is_readable(call.stream_ids))


def _in_place(call: AttentionCall) -> list[Tensor]:
    own = _own_mask(call)
    outputs = [sdpa_over_parts(q, keys, values, call.scale, own) for q, keys, values in _runs(call)]
    return [outputs[0] if len(outputs) == 1 else torch.cat(outputs)]


def _twin(call: Any) -> list[Tensor]:
    q, k, v, keys, values, scale, own = call.q, call.k, call.v, call.ring_k, call.ring_v, call.scale, _own_mask(call)
    if _is_readable(call):
        outputs = []
        for queries, *parts in _runs(call):
            all_k, all_v = (torch.cat(side, 2).transpose(1, 2) for side in parts)
            if own is None:
                outputs.append(sdpa(queries, all_k, all_v, scale))
            else:
                mask = F.pad(own, (all_k.shape[1] - k.shape[1], 0), value=True)
                outputs.append(sdpa_or_zeros(queries, all_k, all_v, scale, mask))
        return [outputs[0] if len(outputs) == 1 else torch.cat(outputs)]

    frame_tokens, sink = call.frame_tokens, call.sink
    # The clocks cannot be read, so all slots take part, masked. Stale ones are zeroed too, since 0 × NaN is NaN.
    ids, clocks, _ = locate_streams(call.clock, call.stream_ids, q.shape[0])
    frames = frames_by_slot(clocks, keys.shape[2] // frame_tokens, sink, call.dilation)
    visible = (frames >= 0) & ((frames < sink) | (frames >= clocks[:, None] - call.lookback))
    seen = visible[:, :, None].expand(-1, -1, frame_tokens).flatten(1)
    all_k, all_v = (
        torch.cat([past[ids].masked_fill(~seen[:, None, :, None], 0), new.transpose(1, 2)], 2).transpose(1, 2)
        for past, new in ((keys, k), (values, v))
    )
    mask = F.pad(seen[:, None], (0, k.shape[1]), value=True)
    if own is None:
        return [sdpa(q, all_k, all_v, scale, mask)]
    return [sdpa_or_zeros(q, all_k, all_v, scale, mask & F.pad(own, (keys.shape[2], 0), value=True))]


def _check(call: Any) -> None:
    k, extra, window, frame_tokens, sink = call.k, call.extra, call.window, call.frame_tokens, call.sink
    check_attention(call)
    check_frames(k, call.v, call.ring_k, call.stream_ids)
    check_int("extra", extra, least=0)
    framed = k.shape[1] - extra
    if framed % frame_tokens or not 1 <= framed // frame_tokens <= window - sink:
        raise ValueError(
            f"k must hold from 1 to {window - sink} whole frames of {frame_tokens} tokens and then extra={extra}, "
            f"got {k.shape[1]} tokens"
        )


_RING_ATTENTION = Op(
    "ring_attention",
    AttentionCall,
    Routes(
        _twin,
        lambda: kernels.attention.plan_attention,
        vendor=Vendor("torch's SDPA, on the ring in place", _is_readable, _in_place),
    ),
    fake=lambda call: fresh_like(call.q),
    check=_check,
    check_values=check_streams,
)
