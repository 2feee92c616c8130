"""Rotary position embedding, with the QK norm that usually comes before it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from kinetrope._checks import FLOATS, WIDEST_ROW, check_choice, check_number, check_shape, check_tensor, check_type
from kinetrope._tensors import may_overwrite, widened
from kinetrope.kernels.rope.call import RopeBackwardCall, RopeCall
from kinetrope.runtime import TRITON, Gradients, Op, fresh_like, named, own_routes, public, triton_route

OptionalKeys = TypeVar("OptionalKeys", Tensor, None)


@public
def rope(
    q: Tensor,
    k: OptionalKeys,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    norm: str | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    q_mean_square: Tensor | None = None,
    k_mean_square: Tensor | None = None,
) -> tuple[Tensor, OptionalKeys]:
    """Normalise and rotate q and k, in one launch.

    Pair `(a, b)` becomes `(a·cos − b·sin, a·sin + b·cos)`. Pair j is channels `(j, j + P)`, or `(2j, 2j + 1)` if
    `interleaved`; channels from 2P on pass through. Norm and rotation are in float32, rounded once at the end.

    Args:
        q: `[B,S,H,D]` or `[T,H,D]`.
        k: alike with its own head count, or None, which comes back as None.
        cos, sin: `[S,P]` or `[B,S,P]` (B may be 1), with 2P ≤ D. They get no gradient. `[B,S,H,P]` gives each head
            its own angles, where q and k have equally many heads.
        norm: first apply `x / sqrt(mean(x²) + eps) · weight`, over each `"head"` or over a whole `"token"`.
        q_weight, k_weight: optional; `[D]` for `"head"`, `[H·D]` for `"token"`.
        q_mean_square, k_mean_square: `[B,S]` or `[T]`, float32, to use as `mean(x²)` with `norm="token"` when
            the heads are split across ranks. They get a gradient.
    """
    _check_constant(cos, sin)
    if isinstance(q_mean_square, Tensor):  # they are small, and the kernels take no strides for them
        q_mean_square = q_mean_square.contiguous()
    if isinstance(k_mean_square, Tensor):
        k_mean_square = k_mean_square.contiguous()
    outputs = ROPE(RopeCall(q, k, cos, sin, q_weight, k_weight, q_mean_square, k_mean_square, interleaved, norm, eps))
    return outputs[0], k if k is None else outputs[1]


@public
def rope_with_value_residual(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    first_v: Tensor,
    share: Tensor,
    *,
    interleaved: bool = False,
    norm: str | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """`rope` of q and k, and in the same launch `v + share · (first_v − v)`, which mixes in a first layer's values.

    Args:
        v, first_v: like k.
        share: a tensor with no axes.
    """
    _check_constant(cos, sin)
    check_tensor("k", k, FLOATS)
    check_tensor("v", v, FLOATS)
    q, k, v = ROPE(RopeCall(q, k, cos, sin, q_weight, k_weight, None, None, interleaved, norm, eps, v, first_v, share))
    return q, k, v


def _check_constant(cos: Tensor, sin: Tensor) -> None:
    if torch.is_grad_enabled() and (getattr(cos, "requires_grad", False) or getattr(sin, "requires_grad", False)):
        raise ValueError("cos and sin get no gradient, but one of them requires it: pass them detached")


def _twin(call: RopeCall) -> list[Tensor]:
    outputs = []
    for given, weight, mean_square in call.sides.values():
        if given is None:
            continue
        x = widened(given)
        if call.norm is not None:
            x = _normalise(x, call.norm, weight, mean_square, call.eps)
        cos, sin = (table if table.dim() == 4 else table.unsqueeze(-2) for table in (call.cos, call.sin))
        x = _rotate(x, cos.to(x.dtype), sin.to(x.dtype), call.interleaved)
        outputs.append(x.to(given.dtype).contiguous())
    if call.v is not None and call.first_v is not None and call.share is not None:
        v = widened(call.v)
        outputs.append((v + call.share.to(v.dtype) * (call.first_v - v)).to(call.v.dtype).contiguous())
    return outputs


def _normalise(x: Tensor, norm: str, weight: Tensor | None, mean_square: Tensor | None, eps: float) -> Tensor:
    if mean_square is None:
        mean_square = x.square().mean(-1 if norm == "head" else (-2, -1), keepdim=True)
    else:
        mean_square = mean_square.to(x.dtype)[..., None, None]
    x = x * torch.rsqrt(mean_square + eps)
    return x if weight is None else x * weight.to(x.dtype).reshape(x.shape[-1 if norm == "head" else -2 :])


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Plain products and sums only. A CPU fuses others differently at a vector's tail, so equal rows would differ."""
    pairs, side = cos.shape[-1], -1 if interleaved else -2
    turning = x[..., : 2 * pairs]
    a, b = turning.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(side)
    partners, cos, sin = (torch.stack(both, side).flatten(-2) for both in ((b, a), (cos, cos), (-sin, sin)))
    turned = (turning * cos).add_(partners.mul_(sin)) if may_overwrite(x) else turning * cos + partners * sin
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def _check(call: RopeCall) -> None:
    q, k, cos, sin, interleaved, norm = call.q, call.k, call.cos, call.sin, call.interleaved, call.norm
    check_tensor("q", q, FLOATS, "B,S,H,D", "T,H,D")
    tokens, head_dim = q.shape[:-2], q.shape[-1]
    if k is not None:
        check_tensor("k", k, [q.dtype], "B,S,H,D" if q.dim() == 4 else "T,H,D", beside=("q", q))
        check_shape("k", k, (*tokens, k.shape[-2], head_dim), why="q's, but for the heads")
    check_tensor("cos", cos, FLOATS, *(("S,P", "B,S,P", "B,S,H,P") if q.dim() == 4 else ("T,P",)), beside=("q", q))
    rows = (tokens[-1], cos.shape[-1])
    if cos.dim() == 4:
        for side in (q, q if k is None else k):
            shapes = ((size, *side.shape[1:3], rows[1]) for size in (1, len(q)))
            check_shape("cos", cos, *shapes, why="one for each head")
    else:
        batched = [(1, *rows), (len(q), *rows)] if q.dim() == 4 else []
        check_shape("cos", cos, rows, *batched, why="a row for each token")
    check_tensor("sin", sin, FLOATS, cos.shape, why="as cos", beside=("q", q))
    if 2 * cos.shape[-1] > head_dim:
        raise ValueError(
            f"cos must have at most {head_dim // 2} columns, one for each pair of channels, got {cos.shape[-1]}"
        )
    check_type("interleaved", interleaved, bool)
    check_choice("norm", norm, (None, "head", "token"))
    check_number("eps", call.eps, least=0)
    for name, (x, weight, mean_square) in call.sides.items():
        _check_norm(name, x, weight, mean_square, norm)
    if k is not None and (call.q_mean_square is None) != (call.k_mean_square is None):
        raise ValueError("q_mean_square and k_mean_square must be given together, got only one")
    if k is not None and call.v is not None:
        check_tensor("v", call.v, [q.dtype], k.shape, why="as k", beside=("q", q))
        check_tensor("first_v", call.first_v, [q.dtype], k.shape, why="as k", beside=("q", q))
        check_tensor("share", call.share, FLOATS, (), why="one number", beside=("q", q))


def _check_norm(
    name: str, x: Tensor | None, weight: Tensor | None, mean_square: Tensor | None, norm: str | None
) -> None:
    if x is None:
        if weight is not None or mean_square is not None:
            raise ValueError(f"{name}_weight and {name}_mean_square must be None, as {name} is, got a tensor")
        return
    covered = x.shape[-1] * (x.shape[-2] if norm == "token" else 1)
    if covered > WIDEST_ROW:
        raise ValueError(f"{name} must have at most {WIDEST_ROW} channels to a head, or to a norm, got {covered}")
    if weight is not None:
        if norm is None:
            raise ValueError(f"{name}_weight needs norm='head' or 'token', got norm=None")
        check_tensor(f"{name}_weight", weight, FLOATS, (covered,), why=f"norm={norm!r}", beside=(name, x))
    if mean_square is not None:
        if norm != "token":
            raise ValueError(f"{name}_mean_square needs norm='token', got norm={norm!r}")
        tokens, dtypes = x.shape[:-2], (torch.float32, torch.promote_types(x.dtype, torch.float32))
        check_tensor(f"{name}_mean_square", mean_square, dtypes, tokens, why="one for each token", beside=(name, x))


def _keep(call: Any, outputs: list[Tensor]) -> tuple[RopeCall, list[Tensor]]:
    return replace(call, q=None, k=None) if call.norm is None else call, []


def _backward(call: RopeCall, outputs: Sequence[Tensor], grads: Sequence[Tensor], wanted: set[str]) -> Gradients:
    found: dict[str, Tensor | None] = {}
    for grad, (name, (x, weight, mean_square)) in zip(grads, call.sides.items(), strict=False):
        side = RopeBackwardCall(grad, x, call.cos, call.sin, weight, mean_square, call.interleaved, call.norm, call.eps)
        places = {name: grad, f"{name}_weight": weight, f"{name}_mean_square": mean_square}
        found.update(named(_ROPE_BACKWARD(side, TRITON), **places))
    if call.v is not None and call.first_v is not None and call.share is not None:
        grad = widened(grads[2])
        share, gap = call.share.to(grad.dtype), call.first_v - widened(call.v)
        mixed = {"v": grad * (1 - share), "first_v": grad * share, "share": (grad * gap).sum()}
        found |= {name: value.to(getattr(call, name).dtype) for name, value in mixed.items()}
    return found


ROPE = Op(
    "rope",
    RopeCall,
    own_routes(_twin, "forward:plan_rope", "cpu:plan_rope"),
    fake=lambda call: fresh_like(call.q, call.k, call.v),
    check=_check,
    keep=_keep,
    backward=_backward,
)
_ROPE_BACKWARD = Op(
    "rope_backward",
    RopeBackwardCall,
    [triton_route("backward:plan_rope_backward")],
    fake=lambda call: fresh_like(call.grad, call.weight, call.mean_square),
)
