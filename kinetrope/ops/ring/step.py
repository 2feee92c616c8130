"""A layer's whole step on a ring. In decoding, checking its three ops apart would take longer than running them."""

from typing import Any

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope.kernels.attention.call import RingCall
from kinetrope.kernels.rope.call import RopeCall
from kinetrope.ops.ring.append import APPEND
from kinetrope.ops.ring.attention import RING_ATTENTION, call_on, ring_attention
from kinetrope.ops.ring.cache import RingKV
from kinetrope.ops.rope.op import ROPE, rope
from kinetrope.runtime import note_recent, uses_tf32
from kinetrope.runtime.context import context
from kinetrope.runtime.public import is_intercepted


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

    The result is theirs. While gradients are off and the arguments keep their layouts, they are checked only once.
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
        if (step := _plan_step(rotation, call_on(ring, *turned, v, scale), ring)) is not None:
            note_recent(key, step)
    return out


def _plan_step(rotation: RopeCall, attention: RingCall, ring: RingKV) -> Any:
    """A function that repeats a step which has passed the checks, and returns None for tensors laid out otherwise."""
    rotate, attend = ROPE.unwatched_plan(rotation), RING_ATTENTION.unwatched_plan(attention)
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
        out = attend(call_on(ring, q, k, v, scale))[0]
        if ring._admits(appends=True):
            append(ring._append_call(k, v, ring._clock, None))
        return out

    return step
