"""Packed attention through other libraries' GPU kernels. They give the log-sum-exp too, which our backward needs."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _torch
from kinetrope._tensors import realigned
from kinetrope.kernels.attention.call import AttentionCall, RingCall, VarlenCall
from kinetrope.runtime import Plan, Route, library_route


def torchs_varlen(q: Tensor, k: Tensor, *others: Any, **options: Any) -> Any:
    grouping = {"enable_gqa": True} if q.shape[-2] != k.shape[-2] else {}
    return _varlen().varlen_attn(q, k, *others, return_aux=_varlen().AuxRequest(lse=True), **grouping, **options)


def _flash_packed(*arguments: Any, scale: float | None) -> Any:
    # Without dropout it makes no probabilities, and this only asks for the log-sum-exp.
    attend = import_module("flash_attn").flash_attn_varlen_func
    return attend(*arguments, softmax_scale=scale, return_attn_probs=True)[:2]


def _packed(attend: Callable[..., tuple[Tensor, Tensor]], call: VarlenCall) -> list[Tensor]:
    q, k, v = realigned(call.q), realigned(call.k), realigned(call.v)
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
    if call.q.dtype.itemsize != 2 or call.is_8bit:
        return "it takes bfloat16 and float16, and no 8 bits"
    if call.at is not None:
        return "it takes no `at`"
    rows = call.q.shape[0] if call.cu_seqlens is None else call.cu_seqlens.shape[0] - 1
    if call.q.numel() == 0 or call.k.numel() == 0 or rows == 0 or min(call.longest) == 0:
        return "it takes no call without queries or keys"
    if rows >= 2**16 - 1 or call.k.numel() >= 2**31 or (isinstance(call, RingCall) and call.ring_k.numel() >= 2**31):
        return "the call is too large for its grid or its 32-bit offsets"
    return None


def _is_on_a_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _beyond_torch(call: AttentionCall) -> str | None:
    if why := _beyond_any(call):
        return why
    if isinstance(call, RingCall) and not _varlen_takes("seqused_k"):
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


def library_routes(through_torch: Plan, through_flash: Plan) -> tuple[Route, ...]:
    def beyond_flash(call: AttentionCall) -> str | None:
        return _beyond_any(call) or _flash_attn_obstacle()

    torchs = library_route("varlen", "torch's varlen_attn", through_torch, _beyond_torch, opaque=True)
    return torchs, library_route("flash-attn", "flash-attn's kernel", through_flash, beyond_flash, opaque=True)


PACKED_LIBRARIES = library_routes(partial(_packed, torchs_varlen), partial(_packed, _flash_packed))


def _varlen() -> Any:
    """On first use, since it imports torch's whole compiler, which takes seconds."""
    return import_module("torch.nn.attention.varlen")
