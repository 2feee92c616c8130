"""Attending over a ring, and appending to one."""

import copy
from dataclasses import field, replace
from math import prod
from typing import Any, ClassVar

import torch
from torch import Tensor

import kinetrope
from kinetrope import ops
from kinetrope._checks import check_int
from kinetrope.ops.ring.formula import Frames, ring_attention, visible_frames
from kinetrope.verify import builder
from kinetrope.verify.accuracy import Function
from kinetrope.verify.builder import INFOS, Arguments, EightBits, New, OpInfo, OpWorkload, Pair, dtype_of_bits
from kinetrope.verify.problem import Filler, Workload


class _Rollout(OpWorkload):
    """It stands for the ring among its own call's arguments."""

    window: int
    frame_tokens: int
    kv_heads: int
    head_dim: int
    clock: int
    frames: int = 1
    streams: int = 1
    sink: int = 0
    dilation: int = 1

    length_fields = ("frame_tokens", "clock", "streams")
    may_be_zero: ClassVar[tuple[str, ...]] = ("clock", "sink")


class RingAttention(_Rollout):
    group: int = 1  # query heads for each KV head
    extra: int = 0
    causal_block: int | None = None
    bounded: bool = field(default=False, repr=False)  # it changes no result, so stored runs compare

    op = "ring_attention"
    may_be_zero = ("clock", "sink", "extra")

    @property
    def visible(self) -> list[int]:
        return visible_frames(self.clock, self.frames, self.window, self.sink, self.dilation)

    @property
    def queries(self) -> int:
        return self.frames * self.frame_tokens + self.extra

    @property
    def shape(self) -> str:
        keys = len(self.visible) * self.frame_tokens + self.queries
        return f"{self.streams}×{self.queries}×{self.kv_heads * self.group}×{self.head_dim}, {keys} keys"

    def call(self, new: New) -> Arguments:
        q = new(self.streams, self.queries, self.kv_heads * self.group, self.head_dim)
        k, v = new(2, self.streams, self.queries, self.kv_heads, self.head_dim)
        bound = 8.0 if self.bounded else None  # the scores' standard deviation is 1
        options = {"extra": self.extra, "causal_block": self.causal_block, "score_bound": bound}
        return {"q": q, "k": k, "v": v, "ring": self} | options


class MovedSinks(RingAttention):
    def call(self, new: New) -> Arguments:
        given = super().call(new)
        return given | {"sink_q": given["q"]}


class RingAppend(_Rollout):
    op = "ring_append"

    @property
    def shape(self) -> str:
        return f"{self.streams}×{self.frames * self.frame_tokens}×{self.kv_heads}×{self.head_dim}"

    def call(self, new: New) -> Arguments:
        k, v = new(self.streams, self.frames * self.frame_tokens, 2, self.kv_heads, self.head_dim).unbind(2)
        return {"self": self, "k": k, "v": v}


class QuantizedRingAttention(EightBits, RingAttention):
    pass


class Int8RingAttention(builder.Int8Scores, RingAttention):
    pass


class Int8QuantizedRingAttention(builder.Int8Scores, QuantizedRingAttention):
    pass


class QuantizedRingAppend(EightBits, RingAppend):
    pass


def _ring(sizes: _Rollout, call: Arguments, fill: Filler) -> Pair:
    """At its clock, and with NaN in its unused slots, so that reading one shows."""
    frame, storage = (sizes.frame_tokens, sizes.kv_heads, sizes.head_dim), dtype_of_bits(sizes) if fill.rounds else None
    frame_bytes = 2 * sizes.streams * prod(frame) * fill.dtype.itemsize
    check_int("the bytes of the ring and its past", (sizes.window + sizes.clock) * frame_bytes, 0, 2**36)
    history = fill.normal(2, sizes.streams, sizes.clock, *frame)
    rule: dict[str, Any] = {"sink": sizes.sink, "dilation": sizes.dilation, "storage": storage}
    spare = sizes.clock if fill.input in ("streams", "at") else 0
    ring = ops.RingKV(
        sizes.window, *frame, streams=sizes.streams, spare=spare, **rule, dtype=fill.dtype, device=fill.device
    )
    stale = history.new_full((), torch.nan).expand(sizes.streams, sizes.window * frame[0], *frame[1:])
    with kinetrope.backend("torch"):
        ring.append(stale, stale)
        ring.reset()
        ring.append(*history.flatten(2, 3))
        if fill.input == "streams":
            ring.rewind(sizes.clock // 2, stream_ids=torch.tensor([0], device=fill.device))
    return Pair(ring, Frames(history, sizes.window, **rule))


def _attend(ring: Frames, stream_ids: Tensor | None = None, at: int | None = None, **call: Any) -> Any:
    """With `stream_ids`, stream 0 is behind the others."""
    if stream_ids is None:
        return ring_attention(ring=ring._replace(history=ring.history[:, :, :at]), **call)
    rows, behind = [], ring.history.shape[2] - ring.history.shape[2] // 2
    for row, stream in enumerate(stream_ids.tolist()):
        own = {name: x[[row]] if isinstance(x, Tensor) else x for name, x in call.items()}
        rows.append(_attend(ring._replace(history=ring.history[:, [stream]]), at=None if stream else behind, **own))
    return torch.cat(rows)


def _half_turn(like: Tensor, call: Arguments, fill: Filler) -> Function:
    """Of half the channels, which rounds nothing. A peer can give its sinks the same turn instead."""
    turn = torch.where(torch.arange(like.shape[-1], device=fill.device) < like.shape[-1] // 2, -1, 1).to(fill.dtype)
    return lambda q, *others: q * turn


def _past_tokens(call: Arguments) -> int:
    return len(call["ring"].visible(call["k"].shape[1] - call.get("extra", 0))) * call["ring"].history.shape[3]


def _held_bytes(ring: Frames, k: Tensor, tokens: int) -> int:
    streams, _, heads, head_dim = k.shape
    return 2 * streams * tokens * heads * (head_dim * k.itemsize if ring.storage is None else head_dim + 4)


def _append_and_read(call: Arguments, /, self: ops.RingKV, k: Tensor, v: Tensor, **ids: Tensor) -> list[Tensor]:
    """Whatever the next frame could see must be held."""
    scratch, tokens = copy.deepcopy(self), self.frame_tokens
    scratch.append(k, v, **ids)
    held = [scratch.read(stream) for stream in range(self.streams)]
    needed = torch.tensor(call["self"].visible(tokens, k.shape[1] // tokens), device=k.device)
    chosen = torch.isin(held[0][2], needed).repeat_interleave(tokens)
    return [torch.stack([each[side][chosen] for each in held]) for side in range(2)]


def _recorded_as(stated: Arguments) -> list[Workload]:
    """A ring's contents need a history, which our own workloads make."""
    sizes, (streams, tokens, *_), extra = dict(stated["ring"]), stated["k"]["shape"], stated.get("extra", 0)
    storage = sizes.pop("storage")
    sizes |= {"streams": streams, "frames": (tokens - extra) // sizes["frame_tokens"]}
    for name, size in sizes.items():
        check_int(name, size, 0, 2**20)
    kinds: Any = (RingAppend, QuantizedRingAppend)
    if "q" in stated:
        kinds = (MovedSinks if "sink_q" in stated else RingAttention, QuantizedRingAttention)
        if "quant" in stated and "sink_q" not in stated:
            kinds = (Int8RingAttention, Int8QuantizedRingAttention)
        sizes |= {"group": stated["q"]["shape"][2] // sizes["kv_heads"], "extra": extra}
        sizes |= {"bounded": "score_bound" in stated, "causal_block": stated.get("causal_block")}
    real = kinds[0](**sizes) if storage is None else kinds[1](**sizes, bits="int8" if storage == "int8" else "fp8")
    few = {"frame_tokens": 3, "clock": 40, "frames": 5, "streams": 2, "kv_heads": 2}
    return [real, replace(real, **{name: min(getattr(real, name), most) for name, most in few.items()})]


_SWAPPED = torch.tensor([1, 0], device="cpu")
INFOS["ring_attention"] = OpInfo(
    _attend,
    draws={
        "ring": _ring,
        "sink_q": _half_turn,
        "quant": builder.quant_if_rounding,
        "stream_ids": lambda like, call, fill: like,
    },
    activations=("q", "v"),
    variations={
        "streams": {"streams": 2, "stream_ids": _SWAPPED},
        "at": {"at": lambda call: call["ring"].clock // 2, "quant": None},  # which no 8-bit kernel serves
        "first-frame": {"clock": 0, "frame_tokens": 16},
        "beside-stale-slots": {"clock": 1, "streams": 2},
        "scale": {"scale": 0.03},
        "lse": {"return_lse": True},
    },
    flops=lambda call: 4 * call["q"].numel() * (_past_tokens(call) + call["k"].shape[1]),
    extra_bytes=lambda call: _held_bytes(call["ring"], call["k"], _past_tokens(call)),
    recorded_as=_recorded_as,
    backward_kernel=True,
)
INFOS["ring_append"] = OpInfo(
    lambda self, k, v, stream_ids=slice(None): self.append(k[stream_ids], v[stream_ids]),  # a swap undoes itself
    draws={"self": _ring, "stream_ids": lambda like, call, fill: like},
    constants=("stream_ids",),
    activations=("k", "v"),
    variations={
        "swapped": {"streams": 2, "stream_ids": _SWAPPED},
        "first-frame": {"clock": 0},
        "past-the-window": {"window": 4, "sink": 1, "frames": 6},
    },
    extra_bytes=lambda call: _held_bytes(call["self"], call["k"], call["k"].shape[1]),
    recorded_as=_recorded_as,
    checked=_append_and_read,
    exact=True,
)

_WAYPOINT = RingAttention(16, 512, 16, 64, clock=41, group=2, bounded=True)
_GLOBAL = replace(_WAYPOINT, window=128, dilation=8, clock=137)
_IN_8_BITS = QuantizedRingAttention(**vars(_WAYPOINT))
_DREAMZERO = RingAttention(9, 880, 40, 128, clock=11, frames=2, extra=25)
_FORCING = RingAttention(12, 1560, 12, 128, clock=18, frames=3, sink=3)
_LLADA2 = RingAttention(1024, 32, 4, 128, clock=127, group=4)
_SHORTER = {"frame_tokens": 104, "kv_heads": 4}, {"frame_tokens": 13}
_READS: list[tuple[Any, ...]] = [
    ("waypoint/720p", _WAYPOINT, {"frame_tokens": 128}, {"frame_tokens": 18}),
    ("waypoint/720p-global", _GLOBAL, {"frame_tokens": 128}, {"frame_tokens": 9, "clock": 152}),
    ("waypoint/360p", replace(_WAYPOINT, frame_tokens=128), {"frame_tokens": 32}, {"frame_tokens": 18, "clock": 0}),
    ("waypoint/4-worlds", replace(_WAYPOINT, streams=4), {"frame_tokens": 32}, {"frame_tokens": 5, "clock": 7}),
    ("dreamzero", _DREAMZERO, {"frame_tokens": 110, "kv_heads": 8}, {"frame_tokens": 11}),
    ("self-forcing", _FORCING, *_SHORTER),
    ("self-forcing/moved-sinks", MovedSinks(**vars(_FORCING)), *_SHORTER),
    ("llada2/4k", _LLADA2, {"window": 128}, {"window": 16, "clock": 3, "frames": 2, "causal_block": 32, "group": 1}),
    ("smolvlm/decode", RingAttention(8192, 1, 3, 64, clock=4095, group=3), {}, {"window": 128, "clock": 70}),
    ("llada2/32k", replace(_LLADA2, clock=1023), {"clock": 511}, {"window": 16, "clock": 9, "group": 1}),
    ("waypoint/720p-int8", _IN_8_BITS, {"frame_tokens": 128}, {"frame_tokens": 10}),
    ("waypoint/720p-fp8", replace(_IN_8_BITS, bits="fp8"), {"frame_tokens": 128}, {"frame_tokens": 10}),
    ("self-forcing/int8", QuantizedRingAttention(**vars(_FORCING)), *_SHORTER),
    ("self-forcing/int8-scores", Int8RingAttention(**vars(_FORCING)), *_SHORTER),
    ("self-forcing/int8-scores-fp8", Int8QuantizedRingAttention(**vars(_FORCING), bits="fp8"), *_SHORTER),
]
_FEW = {"frame_tokens": 3, "kv_heads": 4}
ROWS = [
    *((name, real, medium, {"kv_heads": 1, **small}) for name, real, medium, small in _READS),
    ("waypoint", RingAppend(16, 512, 16, 64, clock=41), {"frame_tokens": 64}, {**_FEW, "streams": 2}),
    ("dreamzero", RingAppend(9, 880, 40, 128, clock=17, frames=2), {"frame_tokens": 110}, {**_FEW, "streams": 2}),
    ("waypoint/int8", QuantizedRingAppend(16, 512, 16, 64, clock=41), {"frame_tokens": 64}, _FEW),
    ("waypoint/fp8", QuantizedRingAppend(16, 512, 16, 64, clock=41, bits="fp8"), {"frame_tokens": 64}, _FEW),
]
