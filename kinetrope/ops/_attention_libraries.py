"""Ring and packed attention through other libraries' GPU kernels, which read our storage in place.

Such a kernel takes one run of keys for each batch row. A ring's past is two runs, or three beside a `sink_q`, so their
results are merged with that of the call's own keys. `auto` comes here only where `kinetrope tune` found it faster.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.kernels.runtime.calls import AttentionCall
from kinetrope.ops._attention_merge import merge_attention
from kinetrope.ops._ring_slots import FLOOR, locate_streams, turns_before
from kinetrope.ops._routes import Vendor
from kinetrope.ops._sdpa import aligned

# Each batch row's stream, first key and count of keys, all int32.
Runs = tuple[Tensor, Tensor, Tensor]
# Takes q [B,S,H,D], k and v [streams,S,Hk,D], runs or None for all, and a scale. Gives the result and lse [B,H,S].
Attend = Callable[[Tensor, Tensor, Tensor, Runs | None, float | None], tuple[Tensor, Tensor]]


def _torch_attend(q: Tensor, k: Tensor, v: Tensor, runs: Runs | None, scale: float | None) -> tuple[Tensor, Tensor]:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    steps = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    options = {"return_aux": _varlen().AuxRequest(lse=True), "scale": scale, **_grouping(q, k)}
    if runs is None:
        k, v, starts = k.flatten(0, 1), v.flatten(0, 1), steps * keys
    else:
        # A ring lies head by head. As one list of tokens, its streams begin all their heads' rows apart.
        apart = k.shape[2] * keys
        k, v = (x.as_strided(((len(x) - 1) * apart + keys, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
        stream, first, options["seqused_k"] = runs
        starts = stream * apart + first
        starts = torch.cat([starts, starts[-1:] + runs[2][-1:]])
    out, lse = _varlen().varlen_attn(q.flatten(0, 1), k, v, steps * queries, starts, queries, keys, **options)
    return out.unflatten(0, (batch, queries)), lse.view(-1, batch, queries).transpose(0, 1)


def _flash_attend(q: Tensor, k: Tensor, v: Tensor, runs: Runs | None, scale: float | None) -> tuple[Tensor, Tensor]:
    options = {}
    if runs is not None:
        stream, first, count = runs
        options = {"cache_batch_idx": stream, "cache_leftpad": first, "cache_seqlens": first + count}
    attend = import_module("flash_attn").flash_attn_with_kvcache
    return attend(q, k, v, softmax_scale=scale, return_softmax_lse=True, **options)


def _grouping(q: Tensor, k: Tensor) -> dict[str, Any]:
    return {"enable_gqa": True} if q.shape[-2] != k.shape[-2] else {}


def _ring(attend: Attend, call: Any) -> list[Tensor]:
    """`visible_rows` in `kernels/ring.py` finds the same runs."""
    sink, tokens, q = call.sink, call.frame_tokens, aligned(call.q)
    cycle = call.ring_k.shape[2] // tokens - sink
    ids, now, _ = locate_streams(call.clock, call.stream_ids, len(q))
    oldest = turns_before((now - call.lookback).maximum(call.marks[ids, FLOOR]).minimum(now), sink, call.dilation)
    count, start, sinks = turns_before(now, sink, call.dilation) - oldest, oldest % cycle, now.clamp(max=sink)
    high, zero = count.minimum(cycle - start), torch.zeros_like(now)
    parts = [(q, sink + start, high)]
    if call.sink_q is None:
        parts += [(q, zero, sinks + count - high)]
    else:
        parts += [(q, sinks, count - high), (aligned(call.sink_q), zero, sinks)]

    found = [attend(q, aligned(call.k), aligned(call.v), None, call.scale)]
    past = call.ring_k.transpose(1, 2), call.ring_v.transpose(1, 2)
    for queries, first, frames in parts:
        out, lse = attend(queries, *past, (ids.int(), (first * tokens).int(), (frames * tokens).int()), call.scale)
        # The libraries differ in what they give for no keys.
        empty = (frames == 0)[:, None, None]
        found += [(out.masked_fill_(empty[..., None], 0), lse.masked_fill(empty, -torch.inf))]
    out, lse = merge_attention([out for out, _ in found], [lse.transpose(1, 2) for _, lse in found])
    return [out, lse.contiguous()] if call.return_lse else [out]


def _torch_packed(q: Tensor, k: Tensor, *others: Any, scale: float | None) -> Any:
    return _varlen().varlen_attn(q, k, *others, scale=scale, **_grouping(q, k))


def _flash_packed(*arguments: Any, scale: float | None) -> Any:
    return import_module("flash_attn").flash_attn_varlen_func(*arguments, softmax_scale=scale)


def _packed(attend: Callable[..., Tensor], call: Any) -> list[Tensor]:
    q, k, v = aligned(call.q), aligned(call.k), aligned(call.v)
    # Clamped, since nobody has checked them on a GPU.
    bounds, k_bounds = call.cu_seqlens.clamp(0, len(q)).int(), call.cu_seqlens_k.clamp(0, len(k)).int()
    out = attend(q, k, v, bounds, k_bounds, *call.longest, scale=call.scale)
    # A span with no keys, and the tokens past the last span, may be left undefined.
    span = torch.searchsorted(bounds[1:], torch.arange(len(q), dtype=torch.int32, device=q.device), right=True)
    blind = F.pad(k_bounds.diff(), (0, 1))[span] == 0
    return [out.masked_fill_(blind[:, None, None], 0).contiguous()]


def _is_plain(call: AttentionCall) -> bool:
    """What every such kernel takes."""
    if call.causal_block is not None or call.softcap is not None or not (call.scale is None or call.scale > 0):
        return False
    if call.q.dtype.itemsize != 2 or not call.q.numel() or not 0 < call.k.numel() < 2**31:
        return False
    if call.ring_k is not None:
        fits = call.ring_k.numel() < 2**31 and len(call.q) < 2**16  # their offsets and grids
        return fits and call.at is None and call.storage is None
    assert call.cu_seqlens is not None
    return not call.return_lse and min(call.longest) > 0 and 1 < len(call.cu_seqlens) < 2**16


def _torch_serves(call: AttentionCall) -> bool:
    """Older releases of torch lack these arguments."""
    needed = {*_grouping(call.q, call.k), *["seqused_k"] * (call.ring_k is not None)}
    return _is_plain(call) and needed <= signature(_varlen().varlen_attn).parameters.keys()


def _flash_serves(call: AttentionCall) -> bool:
    return _is_plain(call) and find_spec("flash_attn") is not None


RING_LIBRARIES = (
    Vendor("torch", _torch_serves, partial(_ring, _torch_attend)),
    Vendor("flash-attn", _flash_serves, partial(_ring, _flash_attend)),
)
PACKED_LIBRARIES = (
    Vendor("torch", _torch_serves, partial(_packed, _torch_packed)),
    Vendor("flash-attn", _flash_serves, partial(_packed, _flash_packed)),
)


def _varlen() -> Any:
    """On first use, since it imports torch's whole compiler, which takes seconds."""
    return import_module("torch.nn.attention.varlen")
