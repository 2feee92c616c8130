"""Attending over a ring, and appending to one. Both are judged against a plain list of every frame."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

import kinetrope
from kinetrope import ops
from kinetrope.bench import formulas, peers
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of


@dataclass(frozen=True)
class _Rollout:
    window: int
    frame_tokens: int
    kv_heads: int
    head_dim: int
    clock: int
    frames: int = 1
    streams: int = 1
    sink: int = 0
    dilation: int = 1

    def roll(self, fill: Filler) -> tuple[ops.RingKV, Tensor]:
        """A ring at this clock, and every frame that it was given: [k or v, streams, frame, token, head, channel]."""
        sizes = (self.frame_tokens, self.kv_heads, self.head_dim)
        ring = ops.RingKV(
            self.window,
            *sizes,
            streams=self.streams,
            sink=self.sink,
            dilation=self.dilation,
            dtype=fill.dtype,
            device=fill.device,
        )
        history = fill.normal(2, self.streams, self.clock, *sizes)
        stale = history.new_full((), torch.nan).expand(self.streams, self.window * self.frame_tokens, *sizes[1:])
        with kinetrope.backend("torch"):
            ring.append(stale, stale)  # so that reading an unused slot shows
            ring.reset()
            ring.append(*history.flatten(2, 3))
        return ring, history


@dataclass(frozen=True)
class RingAttention(_Rollout):
    group: int = 1  # query heads for each KV head
    extra: int = 0
    causal_block: int | None = None

    @property
    def visible(self) -> list[int]:
        return formulas.visible_frames(self.clock, self.frames, self.window, self.sink, self.dilation)

    @property
    def queries(self) -> int:
        return self.frames * self.frame_tokens + self.extra

    @property
    def shape(self) -> str:
        keys = len(self.visible) * self.frame_tokens + self.queries
        return f"{self.streams}×{self.queries}×{self.kv_heads * self.group}×{self.head_dim}, {keys} keys"

    def build(self, fill: Filler) -> Problem:
        ring, history = self.roll(fill)
        past_k, past_v = history[:, :, self.visible].flatten(2, 3)
        past = past_k.shape[1]
        q = fill.normal(self.streams, self.queries, self.kv_heads * self.group, self.head_dim)
        k, v = (fill.normal(self.streams, self.queries, self.kv_heads, self.head_dim) for _ in range(2))
        block = self.causal_block
        mask = None if block is None else formulas.block_causal(self.queries, self.queries, block, fill.device, past)

        def joined(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            return torch.cat([past_k.to(k.dtype), k], 1), torch.cat([past_v.to(v.dtype), v], 1)

        def concatenating(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return peers.sdpa(q, *joined(k, v), mask=mask)

        return Problem(
            (q, k, v),
            lambda q, k, v: ops.ring_attention(q, k, v, ring, extra=self.extra, causal_block=block),
            lambda q, k, v: formulas.attention(q, *joined(k, v), causal_block=block, past=past),
            least_bytes=bytes_of(q, q, k, v, past_k, past_v),
            flops=4 * q.numel() * (past + self.queries),
            eager=concatenating,
            peers=peers.for_ring(concatenating, joined, (q, k, v), mask, block),
        )


@dataclass(frozen=True)
class RingAppend(_Rollout):
    @property
    def shape(self) -> str:
        return f"{self.streams}×{self.frames * self.frame_tokens}×{self.kv_heads}×{self.head_dim}"

    def build(self, fill: Filler) -> Problem:
        ring, history = self.roll(fill)
        k, v = fill.normal(self.streams, self.frames * self.frame_tokens, 2, self.kv_heads, self.head_dim).unbind(2)
        # Whatever the next call could see must be held.
        needed = formulas.visible_frames(self.clock + self.frames, 1, self.window, self.sink, self.dilation)
        cache = history[:, :, formulas.visible_frames(self.clock, 1, self.window, self.sink, self.dilation)].flatten(
            2, 3
        )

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
