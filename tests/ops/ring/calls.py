"""This family's calls, for the tests of what all ops promise."""

from kinetrope import ops
from tests.ops import oracles
from tests.ops.support import Call


def _ring_attention(make, n):
    size, ids = max(n, 1), [2, -1, 0]
    ring = oracles.stale_ring(7, size, 3, 16, streams=3, sink=1, dilation=2, dtype=make.dtype, device=make.device)
    history = oracles.History(ring).fill(make, [2, 0, 11])
    inputs = {"q": make(3, 3 * n, 3, 16), "k": make(3, 2 * size + 1, 3, 16), "v": make(3, 2 * size + 1, 3, 16)}
    others = {"ring": ring, "extra": 1, "stream_ids": make.integers(ids)}
    return Call(ops.ring_attention, lambda q, k, v, **_: history.attention(q, k, v, None, ids, extra=1), inputs, others)


def _ring_attention_options(make, n):
    size, at = max(n, 1), [7, 1, 3]
    ring = oracles.stale_ring(5, size, 3, 16, streams=3, sink=2, spare=3, dtype=make.dtype, device=make.device)
    history = oracles.History(ring).fill(make, [10, 1, 4])
    inputs = {name: make(3, size if name in "kv" else 3 * n, 3, 16) for name in ("q", "k", "v", "sink_q")}

    def formula(q, k, v, sink_q, **_):
        return history.attention(q, k, v, sink_q, at=at, return_lse=True)

    return Call(ops.ring_attention, formula, inputs, {"ring": ring, "at": make.integers(at), "return_lse": True})


BUILDERS = {
    "ring_attention": _ring_attention,
    "ring_attention-options": _ring_attention_options,
}
