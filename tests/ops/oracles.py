"""Whole ops from the plain formulas, with the ops' own signatures."""

import torch

from kinetrope.ops import RingKV
from tests import formulas

rope = formulas.rope


def residual_adaln(x, branch, gate=None, scale=None, shift=None, *, index=None, **options):
    x_new = formulas.gated_residual(x, branch, gate, index=index)
    return x_new, formulas.adaln(x_new, scale, shift, index=index, **options)


def over_spans(q, k, v, bounds, k_bounds, **options):
    return formulas.varlen_attention(
        q, k, v, torch.tensor(bounds, device="cpu"), cu_seqlens_k=torch.tensor(k_bounds, device="cpu"), **options
    )


def expert_mlp(x, chosen, gate_up, down):
    """Every expert on every token, and then the chosen results."""
    gate, up = torch.einsum("td,efd->tef", x, gate_up).chunk(2, -1)
    outputs = torch.einsum("tef,edf->ted", torch.nn.functional.silu(gate) * up, down)
    return torch.einsum("tke,ted->tkd", (chosen[..., None] == torch.arange(len(down), device=x.device)).to(x), outputs)


def stale_ring(*sizes, **options):
    """A new ring whose memory is all NaN, as if left by an earlier user."""
    ring = RingKV(*sizes, **options)
    ring._keys.fill_(torch.nan)
    ring._values.fill_(torch.nan)
    return ring


class Lost(Exception):
    """A ring no longer holds what a call at an earlier clock saw."""


class History:
    """What a ring stands for: a plain list of each stream's frames.

    Beside them are the numbers of those that memory has overwritten, and for each earlier clock, those that had been
    overwritten at that clock and the sinks of that time.
    """

    def __init__(self, ring):
        self.ring = ring
        self.frames = [[] for _ in range(ring.streams)]
        self.gone = [set() for _ in range(ring.streams)]
        self.then = [[] for _ in range(ring.streams)]

    def split(self, k, v, ids):
        size = self.ring.frame_tokens
        for row, stream in enumerate(range(len(k)) if ids is None else ids):
            if stream >= 0:
                starts = range(0, k.shape[1], size)
                yield (
                    stream,
                    [(k[row, i : i + size].detach().clone(), v[row, i : i + size].detach().clone()) for i in starts],
                )

    def append(self, k, v, ids=None):
        ring = self.ring
        room = -(-(ring.window - ring.sink + ring.spare) // ring.dilation)
        for stream, new in self.split(k, v, ids):
            frames = self.frames[stream]
            for frame in new:
                self.then[stream].append((self.gone[stream], frames[: ring.sink]))
                frames.append(frame)
                cycled = [g for g in range(ring.sink, len(frames)) if g % ring.dilation == 0]
                self.gone[stream] = self.gone[stream] | set(cycled[:-room])

    def rewind(self, stream, count):
        clock = len(self.frames[stream]) - count
        del self.frames[stream][clock:], self.then[stream][clock:]
        self.gone[stream] = {g for g in self.gone[stream] if g < clock}

    def write_sinks(self, k, v, ids=None):
        for stream, new in self.split(k, v, ids):
            self.frames[stream][: len(new)] = new[: len(self.frames[stream])]

    def state(self, stream):
        return [each[stream].copy() for each in (self.frames, self.gone, self.then)]

    def load_state(self, state, stream):
        self.frames[stream], self.gone[stream], self.then[stream] = (each.copy() for each in state)

    def fill(self, make, clocks):
        """Give each stream this many more frames, here and in the ring."""
        ring = self.ring
        for stream, count in enumerate(clocks):
            k, v = (make(1, count * ring.frame_tokens, ring.kv_heads, ring.head_dim) for _ in "kv")
            ring.append(k, v, stream_ids=make.integers([stream]))
            self.append(k, v, [stream])
        return self

    def visible(self, stream, count, at=None):
        if stream < 0:
            return []
        ring, frames, gone = self.ring, self.frames[stream], self.gone[stream]
        at = len(frames) if at is None else at
        if at > len(frames):
            raise Lost
        gone_then, sinks = self.then[stream][at] if at < len(frames) else (gone, [])
        seen = formulas.visible_frames(at, count, ring.window, ring.sink, ring.dilation)
        seen = [g for g in seen if g not in gone_then]
        if gone & set(seen) or any(old is not new for old, new in zip(sinks, frames, strict=False)):
            raise Lost
        return seen

    def attention(self, q, k, v, sink_q=None, ids=None, extra=0, at=None, **options):
        size, rows = self.ring.frame_tokens, []
        for row, stream in enumerate(range(len(q)) if ids is None else ids):
            seen = self.visible(stream, (k.shape[1] - extra) // size, at if at is None else at[row])
            keys, values = (
                torch.cat([*(self.frames[stream][g][side].to(q.dtype) for g in seen), own[row]])
                for side, own in enumerate((k, v))
            )
            sinks = (
                {} if sink_q is None else {"sink_q": sink_q[row], "sinks": size * sum(g < self.ring.sink for g in seen)}
            )
            rows.append(formulas.attention(q[row], keys, values, past=size * len(seen), **sinks, **options))
        return tuple(map(torch.stack, zip(*rows, strict=True))) if options.get("return_lse") else torch.stack(rows)


def finite(function):
    """`function`, with 0 for a log-sum-exp of −inf, whose error would be NaN."""

    def run(*tensors, **options):
        found = function(*tensors, **options)
        return found if isinstance(found, torch.Tensor) else (found[0], found[1].masked_fill(found[1] == -torch.inf, 0))

    return run
