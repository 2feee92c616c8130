"""What dense, packed and ring attention share as ops: their checks, their outputs and their backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kinetrope import _checks
from kinetrope._checks import FLOATS, check_choice, check_int, check_number, check_optional, check_shape, check_tensor
from kinetrope.kernels.attention.call import AttentionCall, backward_of
from kinetrope.kernels.attention.tiles import attention_load
from kinetrope.ops.attention.formula import weights_dtype
from kinetrope.runtime import TRITON, Gradients, Op, Request, Route, Watcher, fresh_like, named, triton_route

NO_8_BITS = "it has no products in 8 bits"
_FEW_KEYS = 1024  # as in attention to a prompt, where starting a program weighs as much as its loop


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
    if call.scale is not None:
        check_number("scale", call.scale)
    if call.softcap is not None:
        check_number("softcap", call.softcap, least=1e-6)
    if call.score_bound is not None:
        check_number("score_bound", call.score_bound, least=0)
    if call.causal_block is not None:
        check_int("causal_block", call.causal_block, least=1)
    if call.window is not None:
        check_int("window", call.window, least=1)
    check_int("sink", call.sink, least=0, most=(call.window or 2**31) - 1)
    check_int("lookahead", call.lookahead, least=0)
    if call.causal_block is None and (call.window is not None or call.sink or call.lookahead):
        raise ValueError("causal_block must be given with window, sink or lookahead, which count from its blocks' ends")
    check_optional("key_mask", call.key_mask, [torch.bool], k.shape[:2], why="one for each key", beside=("q", q))
