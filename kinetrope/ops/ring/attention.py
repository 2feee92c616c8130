"""Attention over a ring's past and a call's own frames, alone or within a layer's whole step."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope._checks import check_int, check_optional, check_stream_values, check_tensor, check_type
from kinetrope._tensors import is_capturing, is_readable, needs_gradients
from kinetrope.kernels.attention.call import MOST_DECODED_HEADS, RingCall
from kinetrope.kernels.rope.call import RopeCall
from kinetrope.ops.attention import shared
from kinetrope.ops.attention.sdpa import sdpa_over_parts
from kinetrope.ops.attention.shared import NO_8_BITS, attention_op, check_attention, in_8_bits, results
from kinetrope.ops.attention.twin import MOST_SCORES, Keys, Rule, attend, concatenated
from kinetrope.ops.quantize.op import Quantized
from kinetrope.ops.ring import slots as ring_slots
from kinetrope.ops.ring.append import APPEND, check_frames
from kinetrope.ops.ring.cache import RingKV
from kinetrope.ops.ring.libraries import RING_LIBRARIES
from kinetrope.ops.ring.slots import FLOOR, frames_by_slot, is_lost, locate_streams
from kinetrope.ops.ring.writes import USE_AT
from kinetrope.ops.rope.op import ROPE, rope
from kinetrope.runtime import cpu_decode_route, library_route, note_recent, public, twin_route, uses_tf32
from kinetrope.runtime.context import context
from kinetrope.runtime.dispatch import is_intercepted


@public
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
    at: int | Tensor | None = None,
    sink_q: Tensor | None = None,
    score_bound: float | None = None,
    return_lse: bool = False,
    quant: str | None = None,
) -> Any:
    """`attention` over k and v and the frames of `ring` that are visible. The ring is read in place, and not changed.

    Args:
        q: `[B,Sq,H,D]`.
        k, v: `[B,Sk,Hk,D]` in the ring's dtype: any number of whole frames, then `extra` tokens.
        extra: how many tokens belong to no frame, such as actions or state.
        stream_ids: `[B]`, each row's stream. `RingKV` says which frames it sees.
        causal_block: limits which of k's tokens a query sees, as in `attention`. It hides none of the past.
        at: an int or an integer tensor `[B]`. The call reads as one at that clock did, so its backward may follow
            later appends. If a frame that it needs is gone, that is an error on a CPU and NaN on a GPU.
        sink_q: like q, whose place it takes against the sink frames that the ring holds.
        score_bound, return_lse, quant: as in `attention`. With `quant`, the ring may have any storage.
    """
    check_type("ring", ring, RingKV)
    ring._check_read(at)
    if at is not None or ring._storage is not None:
        check_tensor("q", q, [ring.dtype], "B,S,H,D")
    call = _call_on(ring, q, k, v, scale)
    call.causal_block, call.return_lse, call.score_bound = causal_block, return_lse, score_bound
    call.stream_ids, call.sink_q, call.extra = stream_ids, sink_q, extra
    if at is not None:
        call.at = ring._for_each_row("at", at, q.shape[0])
        if not torch.compiler.is_compiling():
            # Autograd need not refuse an append, since the backward looks at the clock. It still watches the marks.
            call.ring_k, call.ring_v, call.clock = ring._keys.data, ring._values.data, ring._clock.data
    elif needs_gradients(q, k, v) and is_capturing(ring.device):  # no replay could notice a change of the ring
        raise RuntimeError("a CUDA graph's backward would read the ring as it is by then: pass ring_attention `at`")
    return results(_RING_ATTENTION(call if quant is None else in_8_bits(call, quant)), return_lse)


def _call_on(ring: RingKV, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> RingCall:
    held = ring._clock, ring._marks, ring._keys, ring._values, ring._key_scales, ring._value_scales, ring._key_offsets
    return RingCall(q, k, v, scale, None, uses_tf32(q), False, None, *ring._geometry + held, ring._storage)


def ring_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ring: RingKV,
    cos: Tensor,
    sin: Tensor,
    *,
    scale: float | None = None,
    interleaved: bool = False,
    norm: str | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> Tensor:
    """`rope` of q and k, `ring_attention`, and then `ring.append` of k and v, with those functions' arguments.

    The result is theirs. While gradients are off and the arguments keep their layouts, they are checked only once:
    in decoding, checking the three ops apart would take longer than running them.
    """
    key: Any = None
    if type(ring) is RingKV and not (torch.compiler.is_compiling() or torch.is_grad_enabled() or is_intercepted()):
        options, kind = (scale, interleaved, norm, eps), (ring._geometry, ring._storage, ring._dtype)
        key = ring_step, context.backend, uses_tf32(q), kind, options, *map(type, (*options, q_weight, k_weight))
        try:
            recent = context.plans.get(key, ())
        except TypeError:  # an option with no hash, which the checks below will name
            key, recent = None, ()
        for step in recent:
            if (out := step(q, k, v, ring, cos, sin, q_weight, k_weight)) is not None:
                return out
    turned = rope(q, k, cos, sin, interleaved=interleaved, norm=norm, q_weight=q_weight, k_weight=k_weight, eps=eps)
    out = ring_attention(*turned, v, ring, scale=scale)
    ring.append(turned[1], v)
    if key is not None:
        rotation = RopeCall(q, k, cos, sin, q_weight, k_weight, None, None, interleaved, norm, eps)
        if (step := _plan_step(rotation, _call_on(ring, *turned, v, scale), ring)) is not None:
            note_recent(key, step)
    return out


def _plan_step(rotation: RopeCall, attention: RingCall, ring: RingKV) -> Any:
    """A function that repeats a step which has passed the checks, and returns None for tensors laid out otherwise."""
    rotate, attend = ROPE.unwatched_plan(rotation), _RING_ATTENTION.unwatched_plan(attention)
    append = APPEND.unwatched_plan(ring._append_call(attention.k, attention.v, ring._clock, None))
    if rotate is None or attend is None or append is None:
        return None
    scale, options = attention.scale, (None, None, rotation.interleaved, rotation.norm, rotation.eps)
    inputs = rotation.q, rotation.k, attention.v, rotation.cos, rotation.sin
    are_alike = _torch.likeness((*inputs, ring._keys, rotation.q_weight, rotation.k_weight))

    def step(q: Tensor, k: Any, v: Tensor, ring: RingKV, cos: Tensor, sin: Tensor, *weights: Any) -> Tensor | None:
        if not are_alike((q, k, v, cos, sin, ring._keys, *weights)):
            return None
        ring._check_read()
        q, k = rotate(RopeCall(q, k, cos, sin, *weights, *options))  # type: ignore[call-arg]
        out = attend(_call_on(ring, q, k, v, scale))[0]
        if ring._admits(appends=True):
            append(ring._append_call(k, v, ring._clock, None))
        return out

    return step


class _AlikeStreams(NamedTuple):
    """Neighbouring streams that see the same slots, and views `[B,Hk,S,D]` of those, with the call's own last."""

    q: Tensor
    sink_q: Tensor | None
    sink_tokens: int  # beside a `sink_q`, these are the first view
    keys: list[Tensor]
    values: list[Tensor]


def _runs(call: Any) -> Iterator[_AlikeStreams]:
    (streams, clocks), marks = ring_slots.read_streams(call), call.marks.tolist()
    if call.at is not None:
        clocks = [at if stream >= 0 else 0 for stream, at in zip(streams, call.at.tolist(), strict=True)]
    tokens, sink, lookback = call.frame_tokens, call.sink_frames, call.lookback
    floors = [max(sink, marks[stream][FLOOR]) for stream in streams]
    views = [(max(now - lookback, floor), now) for floor, now in zip(floors, clocks, strict=True)]
    runs = ring_slots.stream_runs(streams, views)
    slots, sizes = call.ring_k.shape[2] // tokens, [rows for _, _, rows, _ in runs]
    # One split: the gradient of each slice taken apart would be as large as the whole batch.
    own = call.q, call.sink_q, call.k, call.v
    parts = [[x] * len(runs) if x is None or len(runs) == 1 else x.split(sizes) for x in own]
    for (_, stream, rows, (oldest, now)), q, sink_q, k, v in zip(runs, *parts, strict=True):
        held_sinks = min(now, sink)
        sinks = [(0, held_sinks)] if held_sinks else []
        recent = [(first, last) for _, first, last in ring_slots.slot_runs(oldest, now, slots, sink, call.dilation)]
        spans = sinks + (recent if call.quant else sorted(recent))  # in 8 bits, neighbours in time share a scale
        if len(spans) > 1 and spans[0][1] == spans[1][0] and sink_q is None:  # softmax ignores the order of keys
            spans[:2] = [(spans[0][0], spans[1][1])]
        views_of = [partial(_rows, stream, rows, first * tokens, end * tokens) for first, end in spans]
        keys, values = ([_read(call, side, view, slice(stream, stream + rows)) for view in views_of] for side in (0, 1))
        yield _AlikeStreams(q, sink_q, held_sinks * tokens, [*keys, k.transpose(1, 2)], [*values, v.transpose(1, 2)])


def _read(call: Any, side: int, part: Callable[[Tensor], Tensor], streams: Any) -> Tensor:
    """A part of the ring's keys, or for side 1 its values, in q's dtype."""
    past, scales = (call.ring_v, call.value_scales) if side else (call.ring_k, call.key_scales)
    if scales is None:
        return part(past)
    x = Quantized(part(past).view(call.storage), part(scales)).dequantize()
    return (x if side else x + call.key_offsets[streams, :, None]).to(call.q.dtype)


def _rows(stream: int, streams: int, start: int, end: int, past: Tensor) -> Tensor:
    """`past[stream : stream + streams, :, start:end]`, in a third of the time."""
    (_, heads, _, head_dim), strides = past.shape, past.stride()
    offset = past.storage_offset() + stream * strides[0] + start * strides[2]
    return past.as_strided((streams, heads, end - start, head_dim), strides, offset)


def _is_readable(call: Any) -> bool:
    return call.q.numel() > 0 and ring_slots.streams_are_readable(call) and (call.at is None or is_readable(call.at))


def _hides_own_keys(call: RingCall) -> bool:
    queries, keys = call.q.shape[1], call.k.shape[1]
    return not (call.causal_block is None or queries <= 1 or not keys or call.causal_block >= keys >= queries)


def _beyond_decoding(call: RingCall) -> str | None:
    if call.q.shape[1] != 1 or not 0 < call.q.shape[2] <= MOST_DECODED_HEADS * call.k.shape[2]:
        return "it takes one token, with few heads in a group"
    if call.return_lse or call.at is not None or call.sink_q is not None or call.is_8bit:
        return "it takes no return_lse, at, sink_q or 8 bits"
    return None


def _beyond_sdpa(call: RingCall) -> str | None:
    if call.quant:
        return NO_8_BITS
    if not _is_readable(call):
        return "it must read the clocks, which only an eager call on a CPU can"
    mask_size = call.q.shape[1] * call.q.shape[2] // call.k.shape[2] * call.k.shape[1]
    return "its mask would be too large" if mask_size > MOST_SCORES and _hides_own_keys(call) else None


def _in_place(call: RingCall) -> list[Tensor]:
    mask, queries, keys = None, call.q.shape[1], call.k.shape[1]
    if _hides_own_keys(call):
        mask = Rule.of(call).sees(*(torch.arange(start, keys, device="cpu") for start in (keys - queries, 0)))
    outputs = []
    for q, sink_q, sink_tokens, ks, vs in _runs(call):
        first_q = sink_q if sink_tokens else None
        outputs.append(sdpa_over_parts(q, ks, vs, call.scale, mask, first_q, call.return_lse))
    return concatenated(outputs)


def _twin(call: Any) -> list[Tensor]:
    q, k, v = call.q, call.k, call.v
    if _is_readable(call):
        outputs = []
        for run in _runs(call):
            all_k, all_v = (torch.cat(side, 2).transpose(1, 2) for side in (run.keys, run.values))
            keys = Keys(all_k, all_v, first=k.shape[1] - all_k.shape[1])
            outputs.append(attend(call, run.q, keys, None, run.sink_q, run.sink_tokens))
        return concatenated(outputs)

    frame_tokens, sink = call.frame_tokens, call.sink_frames
    # The clocks cannot be read, so all slots take part, masked. Stale ones are zeroed too, since 0 × NaN is NaN.
    ids, clocks, exists = locate_streams(call.clock, call.stream_ids, q.shape[0])
    marks, now = call.marks[ids], (clocks if call.at is None else call.at)[:, None]
    frames = frames_by_slot(clocks, call.ring_k.shape[2] // frame_tokens, sink, call.dilation)
    recent = frames >= (now - call.lookback).maximum(marks[:, FLOOR, None])
    visible = (frames >= 0) & (frames < now) & ((frames < sink) | recent)
    seen = visible[:, :, None].expand(-1, -1, frame_tokens).flatten(1)
    pasts = [_read(call, side, lambda past: past[ids].masked_fill(~seen[:, None, :, None], 0), ids) for side in (0, 1)]
    if call.quant:
        order = frames.repeat_interleave(frame_tokens, 1).argsort(dim=1, stable=True)
        pasts, seen = [past.take_along_dim(order[:, None, :, None], 2) for past in pasts], seen.gather(1, order)
    all_k, all_v = (torch.cat([pasts[side], x.transpose(1, 2)], 2).transpose(1, 2) for side, x in enumerate((k, v)))
    # Not F.pad, whose C++ from Inductor does not compile for a bool tensor.
    keys = Keys(all_k, all_v, torch.cat([seen, seen.new_ones(len(seen), k.shape[1])], 1), first=-seen.shape[1])
    found = attend(call, q, keys, None, call.sink_q, sink * frame_tokens)
    if call.at is None:
        return found
    spoiler = torch.where(exists & is_lost(call, clocks, marks), torch.nan, 1.0)  # a product spoils gradients too
    return [x * spoiler.to(x.dtype).view(-1, *[1] * (x.dim() - 1)) for x in found]


def _check(call: Any) -> None:
    k, extra, frame_tokens = call.k, call.extra, call.frame_tokens
    check_attention(call)
    check_frames(k, call.v, call.ring_k, call.stream_ids)
    check_int("extra", extra, least=0)
    if k.shape[1] < extra or (k.shape[1] - extra) % frame_tokens:
        raise ValueError(
            f"k must hold whole frames of {frame_tokens} tokens and then extra={extra}, got {k.shape[1]} tokens"
        )
    check_optional("sink_q", call.sink_q, [call.q.dtype], call.q.shape, why="as q", beside=("q", call.q))


def _check_values(call: Any) -> None:
    check_stream_values(call.stream_ids, len(call.clock))
    if call.at is not None and _is_readable(call):
        ids, clocks, exists = locate_streams(call.clock, call.stream_ids, len(call.q))
        for row in (exists & is_lost(call, clocks, call.marks[ids])).nonzero().flatten().tolist():
            raise ValueError(
                f"at must be a clock whose frames the ring still holds as they were, got {call.at[row]} for stream "
                f"{ids[row]}, which is at {clocks[row]}. It cannot pass the clock or reach back over new sinks, "
                "and a ring with more `spare` frames reaches further back over appends."
            )


_DECODE = cpu_decode_route("cpu:plan_decode", _beyond_decoding)
_SDPA = library_route("sdpa", "torch's SDPA, on the ring in place", _in_place, _beyond_sdpa)
_ROUTES = [_DECODE, _SDPA, shared.GENERAL_KERNEL, twin_route(_twin), shared.HOPPER_KERNEL, *RING_LIBRARIES]
_RING_ATTENTION = attention_op("ring_attention", RingCall, _ROUTES, _check, _check_values, if_changed=USE_AT)
