"""Attending over a ring, and appending to one. Both are judged against a plain list of every frame."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

import kinetrope
from kinetrope import ops
from kinetrope._checks import check_int
from kinetrope.bench.accuracy import Function
from kinetrope.bench.peers import library
from kinetrope.bench.workloads import attention as dense
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case


def visible_frames(clock: int, frames: int, window: int, sink: int, dilation: int) -> list[int]:
    """Which of all earlier frames a call that brings `frames` new ones sees."""
    return [g for g in range(clock) if g < sink or (g % dilation == 0 and g >= clock + frames - (window - sink))]


@dataclass(frozen=True)
class _Rollout(Workload):
    window: int
    frame_tokens: int
    kv_heads: int
    head_dim: int
    clock: int
    frames: int = 1
    streams: int = 1
    sink: int = 0
    dilation: int = 1

    traits = Traits(lengths=("frame_tokens", "clock", "streams"), may_be_zero=("clock", "sink"))

    def seen(self, clock: int, frames: int = 1) -> list[int]:
        return visible_frames(clock, frames, self.window, self.sink, self.dilation)

    def roll(self, fill: Filler) -> tuple[ops.RingKV, Tensor]:
        """A ring at this clock, and every frame that it was given: [k or v, streams, frame, token, head, channel]."""
        frame = 2 * self.streams * self.frame_tokens * self.kv_heads * self.head_dim * fill.dtype.itemsize
        check_int("the bytes of the ring and its past", (self.window + self.clock) * frame, 0, 2**36)
        history = fill.normal(2, self.streams, self.clock, self.frame_tokens, self.kv_heads, self.head_dim)
        return self.ring_of(history), history

    def ring_of(self, history: Tensor, storage: torch.dtype | None = None) -> ops.RingKV:
        sizes = (self.frame_tokens, self.kv_heads, self.head_dim)
        ring = ops.RingKV(
            self.window,
            *sizes,
            streams=self.streams,
            sink=self.sink,
            dilation=self.dilation,
            storage=storage,
            dtype=history.dtype,
            device=history.device,
        )
        stale = history.new_full((), torch.nan).expand(self.streams, self.window * self.frame_tokens, *sizes[1:])
        with kinetrope.backend("torch"):
            ring.append(stale, stale)  # so that reading an unused slot shows
            ring.reset()
            ring.append(*history.flatten(2, 3))
        return ring


@dataclass(frozen=True)
class RingAttention(_Rollout):
    group: int = 1  # query heads for each KV head
    extra: int = 0
    causal_block: int | None = None
    bounded: bool = field(default=False, repr=False)  # it changes no result, so stored runs compare

    traits = replace(_Rollout.traits, may_be_zero=("clock", "sink", "extra"), attention=True)

    @property
    def visible(self) -> list[int]:
        return self.seen(self.clock, self.frames)

    @property
    def queries(self) -> int:
        return self.frames * self.frame_tokens + self.extra

    @property
    def shape(self) -> str:
        keys = len(self.visible) * self.frame_tokens + self.queries
        return f"{self.streams}×{self.queries}×{self.kv_heads * self.group}×{self.head_dim}, {keys} keys"

    def corner_cases(self) -> list[Workload]:
        """No past, and one that ends beside stale rows."""
        return [replace(self, clock=0), replace(self, clock=1, streams=self.streams + 1)]

    def sink_turn(self, fill: Filler) -> Tensor | None:
        """What multiplies q to give `sink_q`."""
        return None

    def build(self, fill: Filler) -> Problem:
        return self.build_on(*self.roll(fill), fill)

    def build_on(self, ring: ops.RingKV, history: Tensor, fill: Filler) -> Problem:
        past_k, past_v = history[:, :, self.visible].flatten(2, 3)
        if (turn := self.sink_turn(fill)) is not None:
            past_k[:, : self.sink * self.frame_tokens] *= turn  # the peers are given sinks that have been moved
        past = past_k.shape[1]
        q = fill.normal(self.streams, self.queries, self.kv_heads * self.group, self.head_dim)
        k, v = (fill.normal(self.streams, self.queries, self.kv_heads, self.head_dim) for _ in range(2))
        block, bound = self.causal_block, 8.0 if self.bounded else None  # the scores' standard deviation is 1
        mask = None if block is None else dense.block_causal(self.queries, self.queries, block, fill.device, past)

        def joined(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            return torch.cat([past_k.to(k.dtype), k], 1), torch.cat([past_v.to(v.dtype), v], 1)

        def concatenating(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return dense.sdpa(q, *joined(k, v), mask=mask)

        def in_place(attend: Function) -> Function:
            """As Waypoint's engine has it: a cache that is never copied, whose last rows take this call's keys."""
            caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in joined(k, v)]

            def write_and_attend(q: Tensor, *kv: Tensor) -> Tensor | Sequence[Tensor | None]:
                held = [cache.detach() for cache in caches] if q.requires_grad else caches
                for cache, new in zip(held, kv, strict=True):
                    cache[:, past:] = new
                return attend(q, *held)

            return write_and_attend

        def op(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            sink_q = None if turn is None else q * turn
            return ops.ring_attention(
                q, k, v, ring, extra=self.extra, causal_block=block, sink_q=sink_q, score_bound=bound
            )

        vendors = dense.sdpa_peers(partial(dense.sdpa, mask=mask), q)
        sees = dense.block_causal_rule(self.queries, self.queries, past, block)
        return Problem(
            (q, k, v),
            op,
            lambda q, k, v: dense.attention(q, *joined(k, v), causal_block=block, past=past),
            least_bytes=bytes_of(q, q, k, v, past_k, past_v),
            flops=4 * q.numel() * (past + self.queries),
            eager=concatenating,
            peers={
                **dense.sdpa_peers(concatenating, q),
                "cudnn-in-place": lambda: in_place(vendors["sdpa-cudnn"]()),
                "flash-in-place": lambda: in_place(vendors["sdpa-flash"]()),
                "flex": lambda: in_place(dense.flex(q, past + self.queries, sees)),
                "flash-attn": lambda: in_place(dense.flash_attention(q, block)),
                **({} if ring.storage is None else {"sage": lambda: in_place(_sage_attention(q))}),
            },
            backward_kernel=True,
        )


def _sage_attention(q: Tensor) -> Function:
    return partial(library("sageattention", q).sageattn, tensor_layout="NHD")


@dataclass(frozen=True)
class MovedSinks(RingAttention):
    def sink_turn(self, fill: Filler) -> Tensor:
        """Half a turn of half the channels, which rounds nothing."""
        return torch.where(torch.arange(self.head_dim, device=fill.device) < self.head_dim // 2, -1, 1).to(fill.dtype)


@dataclass(frozen=True)
class RingAppend(_Rollout):
    @property
    def shape(self) -> str:
        return f"{self.streams}×{self.frames * self.frame_tokens}×{self.kv_heads}×{self.head_dim}"

    def build(self, fill: Filler) -> Problem:
        return self.build_on(*self.roll(fill), fill)

    def build_on(self, ring: ops.RingKV, history: Tensor, fill: Filler) -> Problem:
        k, v = fill.normal(self.streams, self.frames * self.frame_tokens, 2, self.kv_heads, self.head_dim).unbind(2)
        # Whatever the next call could see must be held.
        needed = self.seen(self.clock + self.frames)
        cache = history[:, :, self.seen(self.clock)].flatten(2, 3)

        def op(k: Tensor, v: Tensor) -> list[Tensor]:
            ring.append(k, v)
            return []

        def append_and_read(k: Tensor, v: Tensor) -> list[Tensor]:
            scratch = copy.deepcopy(ring)
            scratch.append(k, v)
            held = [scratch.read(stream) for stream in range(self.streams)]
            chosen = torch.isin(held[0][2], torch.tensor(needed, device=fill.device)).repeat_interleave(
                self.frame_tokens
            )
            return [torch.stack([each[side][chosen] for each in held]) for side in range(2)]

        def from_list(*kv: Tensor) -> list[Tensor]:
            frames = [new.unflatten(1, (self.frames, self.frame_tokens)) for new in kv]
            return [
                torch.cat([old.to(new.dtype), new], 1)[:, needed].flatten(1, 2)
                for old, new in zip(history, frames, strict=True)
            ]

        def concatenate_and_slice(*kv: Tensor) -> list[Tensor]:
            return [
                torch.cat([old, new], 1)[:, -self.window * self.frame_tokens :]
                for old, new in zip(cache, kv, strict=True)
            ]

        return Problem(
            (k, v),
            op,
            from_list,
            least_bytes=2 * bytes_of(k, v),
            eager=concatenate_and_slice,
            checked=append_and_read,
            exact=True,
        )


def cases() -> Iterator[Case]:
    local = RingAttention(16, 512, 16, 64, clock=41, group=2, bounded=True)
    llada2 = RingAttention(1024, 32, 4, 128, clock=127, group=4)
    for name, real, medium, small in (
        ("waypoint/720p", local, {"frame_tokens": 128}, {"frame_tokens": 18}),
        (
            "waypoint/720p-global",
            replace(local, window=128, dilation=8, clock=137),
            {"frame_tokens": 128},
            {"frame_tokens": 9, "clock": 152},
        ),
        ("waypoint/360p", replace(local, frame_tokens=128), {"frame_tokens": 32}, {"frame_tokens": 18, "clock": 0}),
        ("waypoint/4-worlds", replace(local, streams=4), {"frame_tokens": 32}, {"frame_tokens": 5, "clock": 7}),
        (
            "dreamzero",
            RingAttention(9, 880, 40, 128, clock=11, frames=2, extra=25),
            {"frame_tokens": 110, "kv_heads": 8},
            {"frame_tokens": 11},
        ),
        (
            "self-forcing",
            RingAttention(12, 1560, 12, 128, clock=18, frames=3, sink=3),
            {"frame_tokens": 104, "kv_heads": 4},
            {"frame_tokens": 13},
        ),
        (
            "self-forcing/moved-sinks",
            MovedSinks(12, 1560, 12, 128, clock=18, frames=3, sink=3),
            {"frame_tokens": 104, "kv_heads": 4},
            {"frame_tokens": 13},
        ),
        ("llada2/4k", llada2, {"window": 128}, {"window": 16, "clock": 3, "frames": 2, "causal_block": 32, "group": 1}),
        ("smolvlm/decode", RingAttention(8192, 1, 3, 64, clock=4095, group=3), {}, {"window": 128, "clock": 70}),
        ("llada2/32k", replace(llada2, clock=1023), {"clock": 511}, {"window": 16, "clock": 9, "group": 1}),
    ):
        yield make_case("ring_attention", name, real, medium, {"kv_heads": 1, **small})
    for name, append in (
        ("waypoint", RingAppend(16, 512, 16, 64, clock=41)),
        ("dreamzero", RingAppend(9, 880, 40, 128, clock=17, frames=2)),
    ):
        small = {"frame_tokens": 3, "kv_heads": 4, "streams": 2}
        yield make_case("ring_append", name, append, {"frame_tokens": append.frame_tokens // 8}, small)
