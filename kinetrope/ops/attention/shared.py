"""What dense, packed and ring attention share as ops: checks, outputs, the backward, and the routes on GPU kernels.

Those are our two, and other libraries' for packed spans, which give the log-sum-exp that our backward needs.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import _checks, _torch
from kinetrope._checks import FLOATS, check_choice, check_int, check_number, check_optional, check_shape, check_tensor
from kinetrope._tensors import realigned
from kinetrope.kernels.attention.call import AttentionCall, RingCall, VarlenCall, backward_of
from kinetrope.kernels.attention.tiles import HOPPER_TILES, attention_load
from kinetrope.ops.attention.formula import weights_dtype
from kinetrope.runtime import HOPPER, TRITON, Gradients, Op, Plan, Request, Watcher, architecture, fresh_like, named
from kinetrope.runtime.routes import Obstacle, Route, kernel_planner, library_route, triton_obstacle, triton_route

NO_8_BITS = "it has no products in 8 bits"
_FEW_KEYS = 1024  # as in attention to a prompt, where starting a program weighs as much as its loop
_HEAD_SIZES = tuple(HOPPER_TILES)
_OTHER_HEAD_SIZE = f"it takes the head sizes {', '.join(map(str, _HEAD_SIZES))}"


def attention_op(
    name: str,
    kind: type[AttentionCall],
    routes: Sequence[Route],
    check: Callable[[Any], None],
    check_values: Callable[[Any], None] | None = None,
    if_changed: str = "",
) -> Op[AttentionCall]:
    backward_kind, kernel = backward_of(kind), triton_route("backward:plan_attention_backward")
    backward_op = Op(f"{name}_backward", backward_kind, [kernel], fake=lambda c: fresh_like(c.q, c.k, c.v, c.sink_q))

    def backward(call: AttentionCall, kept: Sequence[Tensor], grads: Sequence[Tensor], _: set[str]) -> Gradients | None:
        if check_values is not None and call.q.is_cpu:
            check_values(call)  # a ring may since have lost what `at` saw
        if torch.is_grad_enabled():
            return None
        # A graph that was exported with no gradients has not asked for the log-sum-exp.
        result, lse = kept if call.return_lse else op(_with_lse(call), TRITON)
        lse_grad = grads[1].contiguous() if call.return_lse else torch.zeros_like(lse)
        given = backward_kind(**vars(call), result=result, lse=lse, grad=grads[0], lse_grad=lse_grad)
        return named(backward_op(given, TRITON), q=call.q, k=call.k, v=call.v, sink_q=call.sink_q)

    op = Op(
        name,
        kind,
        routes,
        fake=_fake,
        check=check,
        check_values=check_values,
        recorded=_with_lse,
        # A copy, since the caller may change the result in place.
        keep=lambda call, outputs: (call, [outputs[0].clone(), outputs[1]] if call.return_lse else []),
        backward=backward,
        if_changed=if_changed,
        is_8bit=lambda call: call.is_8bit,
        ranking_key=_ranking_key,
    )
    return op


def _ranking_key(request: Request, processors: int) -> str:
    """Only dense attention has routes that differ in their options, and in their backward."""
    call = request.call
    parts = ["int8-" * (call.quant is not None) + attention_load(call, processors)]  # other kernels, judged apart
    if call.q.dtype.itemsize != 2:
        parts.append("wide")
    if call.kind == "dense":
        if call.causal_block is not None:
            parts.append("window" if call.window is not None else "causal" if call.causal_block == 1 else "blocks")
        if call.key_mask is not None:
            parts.append("padded")
        if call.return_lse or call.softcap is not None:
            parts.append("scores")
        if call.k.shape[1] <= _FEW_KEYS:
            parts.append("few-keys")
        if Watcher.AUTOGRAD in request.watchers:
            parts.append("training")
    return "/".join(parts)


def in_8_bits(call: Any, quant: str) -> AttentionCall:
    """The call with `quant`, if an 8-bit kernel serves it."""
    check_choice("quant", quant, (None, "int8"))
    check_tensor("q", call.q, FLOATS, "B,S,H,D")
    others = call.softcap, call.sink_q, call.at, call.window, call.lookahead or None, call.return_lse or None
    call.quant = None if weights_dtype(call.q, call.causal_block, *others) is None else quant
    return call


def results(outputs: list[Tensor], return_lse: bool) -> Any:
    return (outputs[0], outputs[1]) if return_lse else outputs[0]


def _with_lse(call: AttentionCall) -> AttentionCall:
    return replace(call, return_lse=True)


def _fake(call: AttentionCall) -> list[Tensor]:
    lse = [call.q.new_empty(call.q.shape[:-1], dtype=torch.float32)] if call.return_lse else []
    return fresh_like(call.q) + lse


def check_attention(call: AttentionCall, layout: str = "B,S,H,D") -> None:
    q, k, v = call.q, call.k, call.v
    check_tensor("q", q, FLOATS, layout)
    check_tensor("k", k, [q.dtype], layout, beside=("q", q))
    _checks.check_head_dim("q's head size", q.shape[-1])
    check_shape("k", k, (*q.shape[:-3], *k.shape[-3:-1], q.shape[-1]), why="q's batch and head size")
    check_tensor("v", v, [q.dtype], k.shape, why="as k", beside=("q", q))
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"k must have a head count that divides q's {q.shape[-2]}, got {k.shape[-2]}")
    _checks.check_type("return_lse", call.return_lse, bool)
    for name, least in (("scale", None), ("softcap", 1e-6), ("score_bound", 0)):
        if getattr(call, name) is not None:
            check_number(name, getattr(call, name), least)
    for name in ("causal_block", "window"):
        if getattr(call, name) is not None:
            check_int(name, getattr(call, name), least=1)
    check_int("sink", call.sink, least=0, most=(call.window or 2**31) - 1)
    check_int("lookahead", call.lookahead, least=0)
    if call.causal_block is None and (call.window is not None or call.sink or call.lookahead):
        raise ValueError("causal_block must be given with window, sink or lookahead, which count from its blocks' ends")
    check_optional("key_mask", call.key_mask, [torch.bool], k.shape[:2], why="one for each key", beside=("q", q))


def _hopper_obstacle(request: Request) -> Obstacle | None:
    device = request.x.device
    if request.x.is_cpu or architecture(device) != "sm_90":  # no interpreter runs Gluon
        return Obstacle("it needs a GPU of sm_90, such as an H100")
    if (why := _beyond_hopper(request.call)) is not None:
        return Obstacle(why)
    return triton_obstacle(request) or (None if (why := gluon_obstacle(device)) is None else Obstacle(why, ImportError))


def _beyond_hopper(call: AttentionCall) -> str | None:
    if call.quant is not None:
        suits = call.q.dtype.itemsize == 2 and call.q.shape[-1] == 128 and call.causal_block is None
        return None if suits else "in 8 bits it takes bfloat16 and float16 at head size 128, and no causal_block"
    if call.q.dtype.itemsize != 2 or call.storage is not None:
        return "it takes bfloat16 and float16, and no ring of 8 bits"
    if call.causal_block is not None or call.key_mask is not None or call.softcap is not None:
        return "it has no masks and no soft cap"
    if not any(call.q.shape[-1] == size for size in _HEAD_SIZES):
        return _OTHER_HEAD_SIZE
    if not (_suits_tma(call.k) and _suits_tma(call.v)):
        return "TMA needs the strides of k and v to be positive multiples of 16 bytes"
    return None


def _suits_tma(x: Tensor) -> bool:
    if x.stride(-1) != 1 or x.numel() == 0:
        return True  # the one is copied first, and the other never read
    return all(x.shape[axis] == 1 or (x.stride(axis) > 0 and x.stride(axis) % 8 == 0) for axis in range(x.dim() - 1))


@_torch.constant
def gluon_obstacle(device: torch.device) -> str | None:
    """Gluon is experimental, and each release of Triton changes it. Only compiling shows that it still suits."""
    try:
        hopper = import_module("kinetrope.kernels.attention.hopper.forward")
        if device.type == "cuda":
            hopper.compile_sample(device)
    except Exception as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        return f"this Triton's Gluon is missing or has changed ({type(error).__name__}: {str(error).strip()[:200]})"
    return None


GENERAL_KERNEL = triton_route("forward:plan_attention")
HOPPER_KERNEL = Route(
    HOPPER, "Hopper kernel", kernel_planner("hopper.forward:plan_attention"), _hopper_obstacle, opaque=True
)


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
