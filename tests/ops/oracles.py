"""Whole ops from the plain formulas, with the ops' own signatures."""

import torch

from kinetrope.bench import formulas
from kinetrope.ops import RingKV


def rope(q, k, cos, sin, *, interleaved=False, norm=None, eps=1e-6, **tensors):
    def one(name, x):
        weight, mean_square = tensors.get(f"{name}_weight"), tensors.get(f"{name}_mean_square")
        if mean_square is None:
            y = formulas.qk_norm(x, norm, weight, eps)
        else:
            y = (x * torch.rsqrt(mean_square + eps)[..., None, None]).to(x.dtype)
            y = y if weight is None else (y * weight.reshape(x.shape[-2:])).to(x.dtype)
        return formulas.rotate(y, cos, sin, interleaved)

    return one("q", q), None if k is None else one("k", k)


def residual_adaln(x, branch, gate=None, scale=None, shift=None, *, index=None, **options):
    x_new = formulas.gated_residual(x, branch, gate, index=index)
    return x_new, formulas.adaln(x_new, scale, shift, index=index, **options)


def stale_ring(*sizes, **options):
    """A new ring whose memory is all NaN, as if left by an earlier user."""
    ring = RingKV(*sizes, **options)
    ring._keys.fill_(torch.nan)
    ring._values.fill_(torch.nan)
    return ring


class History:
    """What a ring stands for: a plain list of every frame that each stream was ever given."""

    def __init__(self, ring):
        self.ring = ring
        self.frames = [[] for _ in range(ring.streams)]

    def append(self, k, v, ids=None):
        size = self.ring.frame_tokens
        for row, stream in enumerate(range(len(k)) if ids is None else ids):
            if stream >= 0:
                starts = range(0, k.shape[1], size)
                self.frames[stream] += [(k[row, i : i + size].clone(), v[row, i : i + size].clone()) for i in starts]

    def fill(self, make, clocks):
        """Give each stream this many more frames, here and in the ring."""
        ring = self.ring
        for stream, count in enumerate(clocks):
            k, v = (make(1, count * ring.frame_tokens, ring.kv_heads, ring.head_dim) for _ in "kv")
            ring.append(k, v, stream_ids=make.integers([stream]))
            self.append(k, v, [stream])
        return self

    def visible(self, stream, count):
        ring = self.ring
        clock = len(self.frames[stream]) if stream >= 0 else 0
        return formulas.visible_frames(clock, count, ring.window, ring.sink, ring.dilation)

    def attention(self, q, k, v, ids=None, extra=0, **options):
        count = (k.shape[1] - extra) // self.ring.frame_tokens
        rows = []
        for row, stream in enumerate(range(len(q)) if ids is None else ids):
            past = [self.frames[stream][number] for number in self.visible(stream, count)]
            keys, values = (
                torch.cat([*(frame[side].to(q.dtype) for frame in past), own[row]]) for side, own in enumerate((k, v))
            )
            rows.append(formulas.attention(q[row], keys, values, past=len(keys) - k.shape[1], **options))
        return torch.stack(rows)
