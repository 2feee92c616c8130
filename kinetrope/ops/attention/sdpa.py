"""Calling torch's SDPA, within the limits that it does not check."""

from collections.abc import Sequence
from functools import partial
from operator import index
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope._tensors import is_readable, needs_gradients, realigned, widened

_CUDNN_FEWEST_QUERIES = 128
_LONGEST_GRID_AXIS = 65_535  # the fused kernels give samples and heads an axis each


def sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    mask: Tensor | None = None,
    causal: bool = False,
    on_cudnn: bool = False,
) -> Tensor:
    """SDPA on [B,S,H,D], with a mask [..., Sq, Sk] that leaves each query at least one key."""
    if q.numel() == 0 or k.numel() == 0:
        return q.new_zeros(q.shape) + (q[:0].sum() + k[:0].sum() + v[:0].sum())  # zeros that autograd can follow
    if scale is not None and scale <= 0:
        q, scale = q * (-1 if scale else 0), abs(scale) or 1.0  # some back ends take the scale's square root
    if mask is None and not causal and q.is_cpu and q.shape[2] > k.shape[2] and not torch.compiler.is_compiling():
        # A CPU multiplies a few tall matrices faster than many short ones, so grouped heads become more queries.
        folded = q.unflatten(2, (k.shape[2], -1)).transpose(2, 3).flatten(1, 2)
        return sdpa(folded, k, v, scale).unflatten(1, (q.shape[1], -1)).transpose(2, 3).flatten(2, 3).contiguous()
    q, k, v = (x.transpose(1, 2) if x.stride(-1) == 1 else x.transpose(1, 2).contiguous() for x in (q, k, v))
    if on_cudnn:
        needs_lse = needs_gradients(q, k, v)
        out = _torch.cudnn_attention(realigned(q), realigned(k), realigned(v), None, needs_lse, scale=scale)[0]
        return _with_a_gradient_like_it(out).transpose(1, 2).contiguous()
    mask = None if mask is None else mask.unsqueeze(-3) if mask.dim() == 3 else mask
    out = (_torchs_sdpa if q.is_cpu else _within_gpu_limits)(q, k, v, mask, scale, causal)
    if q.is_cpu and (spoiled := _wrongly_zeroed(out, q, k)) is not None:
        out = out * torch.where(spoiled, torch.nan, 1.0).to(out.dtype)  # a product spoils gradients too
    return out.transpose(1, 2).contiguous()


def _wrongly_zeroed(out: Tensor, q: Tensor, k: Tensor) -> Tensor | None:
    """The rows `[B,H,S,1]` that should be NaN, or None if there are surely none.

    torch's CPU kernel gives zeros for a row of under 16 NaN scores, and in 16 bits for an infinite score.
    """
    if is_readable(out) and out.select(-1, 0).all():
        return None
    largest_key = k.detach().abs().amax((2, 3), keepdim=True).repeat_interleave(q.shape[1] // k.shape[1], 1)
    bound = widened(q.detach()).abs().sum(-1, keepdim=True) * largest_key
    return (out == 0).all(-1, keepdim=True) & ~bound.isfinite()


def _torchs_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, causal: bool) -> Tensor:
    grouped = True if q.shape[1] != k.shape[1] else False  # under torch.compile, bool() would stay symbolic
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def _within_gpu_limits(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, causal: bool
) -> Tensor:
    """On [B,H,S,D]. torch picks a fused kernel without checking all that it needs, or else a quadratic formula."""
    if q.shape[1] != k.shape[1] and not _flash_takes_grouped_heads(q, mask):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if mask is not None and _torch.in_func_transform():  # vmap's rule does not align the mask's rows, as SDPA does
        padding = -k.shape[2] % 16
        k, v, mask = F.pad(k, (0, 0, 0, padding)), F.pad(v, (0, 0, 0, padding)), F.pad(mask, (0, padding))
    for axis in (0, 1):
        if q.shape[axis] > _LONGEST_GRID_AXIS:
            half = q.shape[axis] // 2
            halves: list[Any] = [
                (x, x) if x is None or x.dim() < 4 or x.shape[axis] == 1 else x.tensor_split([half], axis)
                for x in (q, k, v, mask)
            ]
            outs = [_within_gpu_limits(q, k, v, mask, scale, causal) for q, k, v, mask in zip(*halves, strict=True)]
            return torch.cat(outs, axis)
    return _with_a_gradient_like_it(_torchs_sdpa(realigned(q), realigned(k), realigned(v), mask, scale, causal))


def cudnn_obstacle(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    """On [B,S,H,D]."""
    if not q.is_cuda:
        return "the tensors are not on a GPU"
    if q.shape[1] <= _CUDNN_FEWEST_QUERIES:
        return "it builds a plan for each new length, which decoding a few tokens at a time cannot afford"
    if max(q.shape[0], q.shape[2]) > _LONGEST_GRID_AXIS:
        return "the call is too large for its grid"
    grouped, gradients = True if q.shape[2] != k.shape[2] else False, needs_gradients(q, k, v)
    allowed = k.shape[1] > 1 and _torch_allows_cudnn(q.device, q.dtype, index(q.shape[3]), grouped, gradients)
    return None if allowed else "torch does not allow it for this call"


@_torch.untraced
def _torch_allows_cudnn(
    device: torch.device, dtype: torch.dtype, head_dim: int, grouped: bool, gradients: bool
) -> bool:
    """It asks about a small call of that kind, since torch.compile cannot trace the question."""
    new = partial(torch.empty, dtype=dtype, device=device, requires_grad=gradients)
    q, k = new(1, 1 + grouped, 256, head_dim), new(1, 1, 256, head_dim)
    return torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(q, k, k, None, 0, False, grouped))


def _with_a_gradient_like_it(out: Tensor) -> Tensor:
    """The fused backward kernels need aligned rows. And torch 2.11 keeps cuDNN's plan for a shape without noting the
    gradient's strides, so a gradient in another layout would be misread."""
    if out.requires_grad and torch.compiler.is_compiling():
        return _GradientLikeIt.apply(out)
    if out.requires_grad:
        out.register_hook(partial(_laid_out, out.stride()))
    return out


class _GradientLikeIt(torch.autograd.Function):
    """The hook, in a form that can be traced. Inductor keeps the strides with which SDPA's backward was traced."""

    @staticmethod
    def forward(ctx: Any, out: Tensor) -> Tensor:
        ctx.save_for_backward(out)  # as SDPA has
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.empty_like(ctx.saved_tensors[0]).copy_(grad)


def _laid_out(strides: tuple[int, ...], grad: Tensor | None) -> Tensor | None:
    if grad is None or (grad.stride() == strides and grad.storage_offset() * grad.itemsize % 16 == 0):
        return grad
    return grad.new_empty_strided(grad.shape, strides).copy_(grad)


def _flash_takes_grouped_heads(q: Tensor, mask: Tensor | None) -> bool:
    """On torch 2.11 the only other fused kernel that every GPU has takes none."""
    return mask is None and q.dtype.itemsize == 2 and q.shape[1] <= _LONGEST_GRID_AXIS and _has_flash(q.device)


@_torch.constant
def _has_flash(device: torch.device) -> bool:
    built = torch.backends.cuda.is_flash_attention_available()
    return device.type == "cuda" and built and torch.cuda.get_device_capability(device)[0] >= 8


def sdpa_over_parts(
    q: Tensor,
    keys: Sequence[Tensor],
    values: Sequence[Tensor],
    scale: float | None,
    last_mask: Tensor | None,
    first_q: Tensor | None,
    return_lse: bool,
) -> list[Tensor]:
    """On a CPU, over keys and values [B,Hk,S,D] that lie in several places.

    The last part may be empty or have a mask, and the first one queries of its own.
    """
    batch, queries, heads, head_dim = q.shape
    if keys[-1].shape[2] == 0:
        keys, values = keys[:-1], values[:-1]
    if not keys:
        lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
        return [q.new_zeros(q.shape), lse][: 1 + return_lse]
    kv_heads = keys[0].shape[1]
    count = queries * heads // kv_heads

    def to_rows(x: Tensor) -> Tensor:
        # A CPU multiplies a few tall matrices faster than many short ones, so grouped heads become more queries.
        x = x if queries == 1 else x.unflatten(2, (kv_heads, -1)).transpose(1, 2)
        x = x.reshape(batch, kv_heads, count, head_dim)
        return x if scale is None or scale > 0 else x * (-1 if scale else 0)

    def from_rows(x: Tensor) -> Tensor:
        x = x if queries == 1 else x.unflatten(2, (queries, -1)).transpose(1, 2)
        return x.reshape(batch, queries, heads, -1)

    def attend(rows: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        qkv = [x if x.stride(-1) == 1 else x.contiguous() for x in (rows, k, v)]
        bias = None
        if mask is not None:
            hidden = ~mask.repeat_interleave(heads // kv_heads, 0)
            bias = q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        out, lse = _torch.cpu_flash_attention(*qkv, attn_mask=bias, scale=None if scale is None else abs(scale) or 1.0)
        if (spoiled := _wrongly_zeroed(out, rows, k)) is not None:
            out, lse = out.masked_fill(spoiled, torch.nan), lse.masked_fill(spoiled[..., 0], torch.nan)
        return out, lse if mask is None else lse.masked_fill(hidden.all(-1), -torch.inf)

    rows = [to_rows(q)] * len(keys)
    if first_q is not None:
        rows[0] = to_rows(first_q)
    parts = [*map(attend, rows, keys[:-1], values[:-1]), attend(rows[-1], keys[-1], values[-1], last_mask)]
    out, lse = parts[0]
    if len(parts) > 1:
        lses = torch.stack([lse for _, lse in parts], -1)
        # Not sigmoid or lerp, which round differently at a vector's tail: a stream would depend on its batch mates.
        shares = lses.softmax(-1).split(1, -1)
        out, *others = (widened(part).mul_(share) for (part, _), share in zip(parts, shares, strict=True))
        for other in others:
            out += other
        out, lse = out.to(q.dtype), lses.logsumexp(-1) if return_lse else lse
    out = from_rows(out).contiguous()
    return [out, from_rows(lse[..., None])[..., 0].contiguous()] if return_lse else [out]
