"""Ring attention through other libraries' GPU kernels, which read our storage in place.

Such a kernel takes one run of keys for each batch row. A ring's past is two runs, or three beside a `sink_q`, so their
results are merged with that of the call's own keys.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from kinetrope._tensors import realigned
from kinetrope.kernels.attention.call import RingCall
from kinetrope.ops.attention.op import merge_attention
from kinetrope.ops.attention.shared import library_routes, torchs_varlen
from kinetrope.ops.ring.slots import FLOOR, locate_streams, turns_before

# Each batch row's stream, first key and count of keys, all int32.
Runs = tuple[Tensor, Tensor, Tensor]
# Takes q [B,S,H,D], k and v [streams,S,Hk,D], runs or None for all, and a scale. Gives the result and lse [B,H,S].
Attend = Callable[[Tensor, Tensor, Tensor, Runs | None, float | None], tuple[Tensor, Tensor]]


def _torch_attend(q: Tensor, k: Tensor, v: Tensor, runs: Runs | None, scale: float | None) -> tuple[Tensor, Tensor]:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    options: dict[str, Tensor] = {}
    if runs is None:
        k, v, starts = k.flatten(0, 1), v.flatten(0, 1), steps * keys
    else:
        # A ring lies head by head. As one list of tokens, its streams begin all their heads' rows apart.
        apart = k.shape[2] * keys
        k, v = (x.as_strided(((len(x) - 1) * apart + keys, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
        stream, first, options["seqused_k"] = runs
        starts = stream * apart + first
        starts = torch.cat([starts, starts[-1:] + runs[2][-1:]])
    out, lse = torchs_varlen(q.flatten(0, 1), k, v, steps * queries, starts, queries, keys, scale=scale, **options)
    return out.unflatten(0, (batch, queries)), lse.view(-1, batch, queries).transpose(0, 1)


def _flash_attend(q: Tensor, k: Tensor, v: Tensor, runs: Runs | None, scale: float | None) -> tuple[Tensor, Tensor]:
    options = {}
    if runs is not None:
        stream, first, count = runs
        options = {"cache_batch_idx": stream, "cache_leftpad": first, "cache_seqlens": first + count}
    attend = import_module("flash_attn").flash_attn_with_kvcache
    return attend(q, k, v, softmax_scale=scale, return_softmax_lse=True, **options)


def _ring(attend: Attend, call: RingCall) -> list[Tensor]:
    """`visible_rows` in `kernels/ring/slots.py` finds the same runs."""
    sink, tokens, q = call.sink_frames, call.frame_tokens, realigned(call.q)
    cycle = call.ring_k.shape[2] // tokens - sink
    ids, now, _ = locate_streams(call.clock, call.stream_ids, len(q))
    oldest = turns_before((now - call.lookback).maximum(call.marks[ids, FLOOR]).minimum(now), sink, call.dilation)
    count, start, sinks = turns_before(now, sink, call.dilation) - oldest, oldest % cycle, now.clamp(max=sink)
    high, zero = count.minimum(cycle - start), torch.zeros_like(now)
    parts = [(q, sink + start, high)]
    if call.sink_q is None:
        parts += [(q, zero, sinks + count - high)]
    else:
        parts += [(q, sinks, count - high), (realigned(call.sink_q), zero, sinks)]

    found = [attend(q, realigned(call.k), realigned(call.v), None, call.scale)]
    past = call.ring_k.transpose(1, 2), call.ring_v.transpose(1, 2)
    for queries, first, frames in parts:
        out, lse = attend(queries, *past, (ids.int(), (first * tokens).int(), (frames * tokens).int()), call.scale)
        # The libraries differ in what they give for no keys.
        empty = (frames == 0)[:, None, None]
        found += [(out.masked_fill_(empty[..., None], 0), lse.masked_fill(empty, -torch.inf))]
    out, lse = merge_attention([out for out, _ in found], [lse.transpose(1, 2) for _, lse in found])
    return [out, lse.contiguous()] if call.return_lse else [out]


RING_LIBRARIES = library_routes(partial(_ring, _torch_attend), partial(_ring, _flash_attend))
