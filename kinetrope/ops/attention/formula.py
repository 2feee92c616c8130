"""The formulas of `attention` and `varlen_attention`."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kinetrope._tensors import widened
from kinetrope.kernels.attention.call import GEFORCE, KEYS_OF_A_SCALE
from kinetrope.kernels.quantize.call import LEAST_DIVISOR
from kinetrope.ops.quantize.formula import Quantized, quantize
from kinetrope.runtime import INTERPRETER
from kinetrope.runtime.context import TRITON, architecture, context

Visibility = Callable[[Tensor, Tensor], Tensor]  # whether a query, by number, sees a key

_MOST_KEPT_SCORES = 2**24  # of one head; past that, a backward recomputes them
_MOST_SCORES = 2**27  # that are worked out at once: 1 GiB of float64


def block_causal_rule(
    queries: int, keys: int, past: int, block: int | None, window: int | None = None, sink: int = 0, lookahead: int = 0
) -> Visibility:
    """A query sees all of the `past` keys that come first, and what the options leave of the others."""
    if block is None:
        return lambda query, key: key >= 0

    def sees(query: Tensor, key: Tensor) -> Tensor:
        end = past + ((query + (keys - queries)) // block + 1) * block
        seen = (key < past) | (key < end + lookahead)
        return seen if window is None else seen & ((key < sink) | (key >= end - (window - sink)))

    return sees


def block_causal(
    queries: int, keys: int, causal_block: int | None, device: torch.device, past: int = 0, **window: Any
) -> Tensor:
    """That rule as a mask, [queries, past + keys]."""
    sees = block_causal_rule(queries, keys, past, causal_block, **window)
    mask = sees(torch.arange(queries, device=device)[:, None], torch.arange(past + keys, device=device))
    return mask.expand(queries, past + keys)


def weights_dtype(q: Tensor, causal_block: int | None, *unserved: object) -> torch.dtype | None:
    """That in which weights meet values in a call with `quant`, or None if no 8-bit kernel serves it.

    It is `unserved` if any of those is given. On sm_90 and sm_100 the general kernel is no match for cuDNN, so it
    serves there only by name, or in place of the Hopper kernel. A CPU rounds as the coarsest kernel would.
    """
    name = architecture(q.device)
    if any(x is not None for x in unserved):
        return None
    if context.backend != TRITON and causal_block is None and q.shape[-1] == 128:
        if name == INTERPRETER.name or (name == "sm_90" and q.dtype is not torch.float32):
            return torch.float8_e4m3fn
    return torch.float16 if name in (INTERPRETER.name, "sm_80", *GEFORCE) or context.backend == TRITON else None


def _keys_in_int8(k: Tensor, key_mask: Tensor | None) -> Tensor:
    """Less their mean, with one scale for each tile of those that count. The others are zeros."""
    counts = (k.new_ones(k.shape[:-3] + k.shape[-3:-2], dtype=torch.bool) if key_mask is None else key_mask)[..., None]
    mean = k.float().sum(-3, keepdim=True) / counts.sum(-2, keepdim=True).clamp(min=1)[..., None]
    centred = (k.float() - mean.bfloat16()).where(counts[..., None], 0)
    tile = ((counts.cumsum(-2) - 1).clamp(min=0) // KEYS_OF_A_SCALE).expand(k.shape[:-1])
    largest = centred.new_zeros(tile.shape).scatter_reduce(-2, tile, centred.abs().amax(-1), "amax")
    scales = (largest / torch.full_like(largest, 127)).gather(-2, tile)[..., None]
    return Quantized((centred / scales.clamp(min=LEAST_DIVISOR)).round(), scales).dequantize(k.dtype)


def _operand(x: Tensor, dtype: torch.dtype | None, axis: int, most: int) -> Tensor:
    """Rounded, with the largest on an axis at `most`. That is the precision of a product, so float64 has none of it."""
    if dtype is None or x.dtype is torch.float64:
        return x
    unit = (x.float().abs().amax(axis, keepdim=True) / most).clamp(min=2.0**-120)
    return ((x / unit).to(dtype).float() * unit).to(x.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal_block: int | None = None,
    past: int = 0,
    key_mask: Tensor | None = None,
    softcap: float | None = None,
    sink_q: Tensor | None = None,
    sinks: int = 0,
    score_bound: float | None = None,
    return_lse: bool = False,
    quant: str | torch.dtype | None = None,
    **window: Any,
) -> Any:
    """On [..., S, H, D], a head and some queries at a time to bound the memory. The first `past` keys are never
    masked, and the first `sinks` of them meet `sink_q`. `quant` may also be what `weights_dtype` gives."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    hidden = None
    if causal_block is not None or key_mask is not None:
        hidden = ~block_causal(q.shape[-3], k.shape[-3] - past, causal_block, q.device, past, **window)
    if hidden is not None and key_mask is not None:
        hidden = hidden | ~key_mask[..., None, :]
        k, v = (x.where(key_mask[..., None, None], 0) for x in (k, v))
    if isinstance(quant, str):
        quant = weights_dtype(q, causal_block, softcap, sink_q, return_lse or None, *window.values())
    if (product := quant if k.numel() else None) is not None:
        q, k, v = quantize(q, torch.int8).dequantize(q.dtype), _keys_in_int8(k, key_mask), _operand(v, product, -3, 448)

    def some_rows(head: int, rows: slice) -> tuple[Tensor, Tensor | None]:
        keys, values = (x[..., head * k.shape[-2] // q.shape[-2], :] for x in (k, v))
        scores = q[..., rows, head, :] @ keys.mT * scale
        if sink_q is not None:
            scores = torch.cat([sink_q[..., rows, head, :] @ keys[..., :sinks, :].mT * scale, scores[..., sinks:]], -1)
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        if hidden is None:
            weights = _operand(scores.softmax(-1), product, -1, 256)
            return weights @ values, widened(scores).logsumexp(-1) if return_lse else None
        unseen = hidden[..., rows, :]
        scores = scores.masked_fill(unseen, torch.finfo(q.dtype).min)
        lse = widened(scores).logsumexp(-1).masked_fill(unseen.all(-1), -torch.inf) if return_lse else None
        return _operand(scores.softmax(-1), product, -1, 256).masked_fill(unseen, 0) @ values, lse

    large = q.requires_grad and q.shape[:-2].numel() * k.shape[-3] > _MOST_KEPT_SCORES
    run = partial(checkpoint, some_rows, use_reentrant=False) if large else some_rows
    step = max(_MOST_SCORES // max(prod(k.shape[:-2]), 1), 1)

    def all_heads(start: int) -> tuple[Tensor, Any]:
        outs, lses = zip(*(run(head, slice(start, start + step)) for head in range(q.shape[-2])), strict=True)
        return torch.stack(outs, -2), torch.stack(lses, -1) if return_lse else None

    outs, lses = zip(*map(all_heads, range(0, q.shape[-3], step) if q.shape[-3] > step else [0]), strict=True)
    return (torch.cat(outs, -3), torch.cat(lses, -2)) if return_lse else torch.cat(outs, -3)


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int = 0, **options: Any) -> Any:
    bounds, k_bounds = cu_seqlens.tolist(), options.pop("cu_seqlens_k", cu_seqlens).tolist()
    options.pop("max_seqlen_k", None)
    spans = [*zip(pairwise(bounds), pairwise(k_bounds), strict=True), ((bounds[-1], len(q)), (0, 0))]
    found = [attention(q[a:b], k[c:d], v[c:d], **options) for (a, b), (c, d) in spans]
    return tuple(map(torch.cat, zip(*found, strict=True))) if options.get("return_lse") else torch.cat(found)
