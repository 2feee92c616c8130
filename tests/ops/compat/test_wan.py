"""Wan's rotary functions keep their meanings, and the manual's ring equals a rolling cache."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from kinetrope import ops
from kinetrope.ops.compat import causal_rope_apply, rope_apply
from tests.ops.compat import plain
from tests.ops.support import assert_accurate, assert_same, unreadable
from tests.test_docs import blocks


def frequencies(rows=8, pairs=8):
    return torch.polar(torch.ones(rows, pairs).double(), 7 * torch.rand(rows, pairs).double())


@pytest.mark.parametrize("sizes", [nullcontext, unreadable], ids=["read", "unread"])
@pytest.mark.parametrize(
    ("grids", "start", "dtype"),
    [([[2, 3, 4]] * 2, 6, torch.bfloat16), ([[3, 2, 4], [1, 5, 3], [2, 0, 0]], torch.tensor(2), torch.float32)],
    ids=["equal", "mixed"],
)
def test_causal_rope_apply(grids, start, dtype, sizes, backend):
    options = {"grid_sizes": torch.tensor(grids), "freqs": frequencies(), "start_frame": start}
    both = [partial(f, **options) for f in (causal_rope_apply, plain.wan_rope)]
    with sizes():
        for backward in (False, True):
            assert_accurate(*both, [torch.randn(len(grids), 24, 2, 16, dtype=dtype)], backward=backward)


def test_rope_apply_gives_float32_with_no_rounding_on_the_way(backend):
    options = {"grid_sizes": torch.tensor([[2, 2, 3]]), "freqs": frequencies(pairs=64)}
    x = torch.randn(1, 14, 2, 128, dtype=torch.bfloat16, requires_grad=True)
    found, expected = rope_apply(x, **options), plain.wan_rope(x.double(), **options).float()
    assert_close(found, expected)
    weights = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(y, x, weights) for y in (found, expected)))


def test_an_empty_batch():
    assert rope_apply(torch.randn(0, 4, 2, 16), torch.zeros(0, 3).long(), frequencies()).shape == (0, 4, 2, 16)


def test_frames_past_the_table_are_nan_where_they_cannot_be_refused():
    with unreadable():
        out = causal_rope_apply(torch.randn(1, 8, 1, 16), torch.tensor([[3, 1, 2]]), frequencies(), 6)
    assert out.isnan().flatten(2).any(-1).tolist() == [[False] * 4 + [True] * 2 + [False] * 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"start_frame": 6}, ValueError, "freqs must have 9 rows"),
        ({"start_frame": torch.tensor(6)}, ValueError, "freqs must have 9 rows"),
        ({"start_frame": -1}, ValueError, "start_frame"),
        ({"start_frame": torch.tensor([0, 1])}, ValueError, "start_frame"),
        ({"grid_sizes": torch.tensor([[1, 1, 9]])}, ValueError, "freqs must have 9 rows"),
        ({"grid_sizes": torch.tensor([[4, 2, 2]])}, ValueError, "grid_sizes"),
        ({"grid_sizes": torch.tensor([[3, 2, 2]] * 2)}, ValueError, "grid_sizes"),
        ({"freqs": torch.ones(8, 8)}, TypeError, "freqs"),
        ({"freqs": frequencies(pairs=6)}, ValueError, "freqs"),
    ],
)
def test_bad_arguments(options, error, message):
    options = {"grid_sizes": torch.tensor([[3, 2, 2]]), "freqs": frequencies(), **options}
    with pytest.raises(error, match=message):
        causal_rope_apply(torch.randn(1, 12, 2, 16), **options)


class RollingCache:
    """Keys and values in time order. Every pass writes its chunk; a full cache drops what follows the sinks."""

    def __init__(self, capacity, sink):
        self.capacity, self.sink = capacity, sink
        self.held, self.end = None, 0

    def attend(self, q, k, v, start):
        chunk = torch.stack([k, v])
        past = chunk[:, :, :0] if self.held is None else self.held[:, :, : self.held.shape[2] - (self.end - start)]
        self.held, self.end = torch.cat([past, chunk], 2), start + k.shape[1]
        if (excess := self.held.shape[2] - self.capacity) > 0:
            self.held = torch.cat([self.held[:, :, : self.sink], self.held[:, :, self.sink + excess :]], 2)
        return plain.attention(q, *self.held)


@pytest.fixture(scope="module")
def manual():
    names = {}
    exec(blocks("docs/guides/move-a-cache-onto-a-ring.md", "python")[0], names)
    return names


@pytest.mark.parametrize(("window", "sink"), [(7, 1), (8, 4), (6, 0)])
@pytest.mark.in_turn("backend")
def test_the_manuals_ring_is_a_rolling_cache(window, sink, manual, backend):
    ring, cache = ops.RingKV(window, 2, 1, 16, streams=2, sink=sink), RollingCache(2 * window, 2 * sink)
    grid_sizes, freqs = torch.tensor([[3, 1, 2]] * 2), frequencies(rows=12)
    for frame in range(0, 12, 3):
        for commit in (False, True):
            q, k, v = torch.randn(3, 2, 6, 1, 16)
            found = manual["self_attention"](q, k, v, grid_sizes, freqs, ring, commit)
            q, k = (plain.wan_rope(x, grid_sizes, freqs, frame) for x in (q, k))
            assert_close(found, cache.attend(q, k, v, 2 * frame))
    assert_same(ring.read(1)[1].reshape(-1), cache.held[1, 1].reshape(-1))
