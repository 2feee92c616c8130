"""Ring and packed attention through other libraries' GPU kernels, which read our storage in place.

Such a kernel takes one run of keys for each batch row. A ring's past is two runs, or three beside a `sink_q`, so their
results are merged with that of the call's own keys. They give the log-sum-exp too, which our backward needs.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope.kernels.runtime.calls import AttentionCall
from kinetrope.ops._attention_merge import merge_attention
from kinetrope.ops._ring_slots import FLOOR, locate_streams, turns_before
from kinetrope.ops._route_kinds import library_route
from kinetrope.ops._routes import Route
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
    return _varlen().varlen_attn(
        q, k, *others, return_aux=_varlen().AuxRequest(lse=True), scale=scale, **_grouping(q, k)
    )


def _flash_packed(*arguments: Any, scale: float | None) -> Any:
    # Without dropout it makes no probabilities, and this only asks for the log-sum-exp.
    return import_module("flash_attn").flash_attn_varlen_func(*arguments, softmax_scale=scale, return_attn_probs=True)[
        :2
    ]


def _packed(attend: Callable[..., tuple[Tensor, Tensor]], call: Any) -> list[Tensor]:
    q, k, v = aligned(call.q), aligned(call.k), aligned(call.v)
    # Clamped, since nobody has checked them on a GPU.
    bounds, k_bounds = call.cu_seqlens.clamp(0, len(q)).int(), call.cu_seqlens_k.clamp(0, len(k)).int()
    out, lse = attend(q, k, v, bounds, k_bounds, *call.longest, scale=call.scale)
    # A span with no keys, and the tokens past the last span, may be left undefined.
    span = torch.searchsorted(bounds[1:], torch.arange(len(q), dtype=torch.int32, device=q.device), right=True)
    blind = F.pad(k_bounds.diff(), (0, 1))[span, None] == 0
    lses = [lse.T.masked_fill(blind, -torch.inf).contiguous()] if call.return_lse else []
    return [out.masked_fill_(blind[..., None], 0).contiguous(), *lses]


def _beyond_any(call: AttentionCall) -> str | None:
    if not _is_on_a_gpu(call.q):
        return "the tensors are not on a GPU"
    if call.causal_block is not None or call.softcap is not None or not (call.scale is None or call.scale > 0):
        return "it takes no causal_block, no softcap and only a positive scale"
    if call.q.dtype.itemsize != 2 or call.storage is not None:
        return "it takes bfloat16 and float16, and no ring of 8 bits"
    if call.at is not None:
        return "it takes no `at`"
    rows = call.q.shape[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
    if call.q.numel() == 0 or call.k.numel() == 0 or rows == 0 or min(call.longest) == 0:
        return "it takes no call without queries or keys"
    if rows >= 2**16 - 1 or call.k.numel() >= 2**31 or (call.ring_k is not None and call.ring_k.numel() >= 2**31):
        return "the call is too large for its grid or its 32-bit offsets"
    return None


def _is_on_a_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _beyond_torch(call: AttentionCall) -> str | None:
    if why := _beyond_any(call):
        return why
    if call.ring_k is not None and not _varlen_takes("seqused_k"):
        return "this torch's varlen_attn has no seqused_k"
    if call.q.shape[-2] != call.k.shape[-2] and not _varlen_takes("enable_gqa"):
        return "this torch's varlen_attn takes no grouped heads"
    return None


@_torch.untraced
def _varlen_takes(argument: str) -> bool:
    return argument in signature(_varlen().varlen_attn).parameters


@_torch.untraced
def _flash_attn_obstacle() -> str | None:
    try:
        module = import_module("flash_attn")
    except ImportError:
        return "flash-attn is not installed"
    # flash-attn-4 alone leaves an empty package of that name.
    has_them = hasattr(module, "flash_attn_with_kvcache") and hasattr(module, "flash_attn_varlen_func")
    return None if has_them else "the installed flash_attn lacks the functions of flash-attn 2"


def _routes(
    through_torch: Callable[[Any], list[Tensor]], through_flash: Callable[[Any], list[Tensor]]
) -> tuple[Route, ...]:
    def beyond_flash(call: AttentionCall) -> str | None:
        return _beyond_any(call) or _flash_attn_obstacle()

    return (
        library_route("varlen", "torch's varlen_attn", through_torch, _beyond_torch, opaque=True),
        library_route("flash-attn", "flash-attn's kernel", through_flash, beyond_flash, opaque=True),
    )


RING_LIBRARIES = _routes(partial(_ring, _torch_attend), partial(_ring, _flash_attend))
PACKED_LIBRARIES = _routes(partial(_packed, _torch_packed), partial(_packed, _flash_packed))


def _varlen() -> Any:
    """On first use, since it imports torch's whole compiler, which takes seconds."""
    return import_module("torch.nn.attention.varlen")
