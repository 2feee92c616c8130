"""The Hopper kernel's walk over the runs of keys, in the interpreter, against a plain list of frames."""

import torch
import triton
import triton.language as tl
from hypothesis import given, strategies as st

from kinetrope import ops
from kinetrope.kernels.attention.hopper.walk import count_steps, locate, plan_walk
from kinetrope.kernels.attention.keys import Ring, Sequence, Storage, find_past
from kinetrope.kernels.attention.loop import Form
from kinetrope.kernels.ring.call import Slots
from kinetrope.runtime.launch import prepare
from tests.ops.oracles import History, Lost
from tests.ops.support import examples

MOST_STEPS = tl.constexpr(256)
FORM = Form(1, 1, 8, ((0, 8, 8),), 128, 128, 128, causal=False, negate=False, precision="ieee", align=8)


@triton.jit
def walk_kernel(keys, clock, marks, at, table, slots, lookback, own, splits, APART: tl.constexpr, KEYS: tl.constexpr):
    """For each step of each split: what the producer copies, and what the consumers take that tile to be."""
    zero, split = tl.cast(0, tl.int32), tl.program_id(0)
    sequence = Sequence(zero, zero, zero, zero, zero + 5, own)
    storage = Storage(keys, keys, None, None, None, clock, marks)
    past = find_past(Ring(storage, slots, None, at, lookback), sequence, APART, FORM)
    walk = plan_walk(sequence, past, (split, splits), APART, KEYS)
    steps = count_steps(walk, KEYS)
    masks = steps.empty
    for step in range(steps.count):
        run, row, empty = locate(walk, walk.first + step, KEYS)
        meets_sinks = steps.starts_on_sinks if step == 0 else (masks == 0) & (steps.sinks_end > step)
        found = (run == len(walk.lengths) - 1, row, empty, masks & 255, meets_sinks)
        for column in tl.static_range(5):
            tl.store(table + (split * MOST_STEPS + step) * 5 + column, found[column].to(tl.int32))
        masks >>= 8


@examples(150)
@given(st.data(), st.sampled_from([4, 128]), st.integers(1, 5), st.booleans())
def test_each_visible_key_comes_once_and_no_other(data, tile, splits, apart):
    def draw(least, most):
        return data.draw(st.integers(least, most))

    sink, size = draw(0, 3), data.draw(st.sampled_from([1, 3, tile - 1, tile, tile + 1, 2 * tile + 3]))
    ring = ops.RingKV(sink + draw(1, 7), size, 1, 8, sink=sink, dilation=draw(1, 3), spare=draw(0, 3))
    history, clock = History(ring), draw(0, 20)
    numbered = torch.arange(clock * size).float().view(1, -1, 1, 1).expand(-1, -1, 1, 8)
    ring._keys.fill_(-1)
    ring.append(numbered, numbered)
    history.append(numbered, numbered)
    dropped = draw(0, min(clock, 3))
    ring.rewind(dropped)
    history.rewind(0, dropped)
    frames, at = draw(0, 2), data.draw(st.none() | st.integers(max(clock - dropped - 2, 0), clock - dropped))
    own = frames * size + draw(0, 2)
    try:
        seen = history.visible(0, frames, at)
    except Lost:
        return

    slots = Slots(1, size, sink, ring.dilation, ring._slots - sink)
    table, lookback = torch.full((splits, MOST_STEPS.value, 5), -1, dtype=torch.int32), ring.window - sink - frames
    sizes = {"slots": slots, "lookback": max(lookback, 0), "own": own, "splits": splits}
    launch = prepare(walk_kernel, ring.device, splits, 1, **sizes, APART=apart, KEYS=tile)
    launch(ring._keys, ring._clock, ring._marks, None if at is None else torch.tensor([at]), table)

    own_rows, past, sinks = [], [], []
    for is_own, row, empty, masked, meets_sinks in table[table[..., 0] >= 0].tolist():
        assert 0 <= masked == empty < tile
        rows = range(row, row + tile - empty)
        if is_own:
            own_rows += rows
        else:
            (sinks if apart and meets_sinks else past).extend(ring._keys[0, 0, list(rows), 0].long().tolist())
        assert not (apart and is_own and meets_sinks)
    tokens = [frame * size + token for frame in seen for token in range(size)]
    assert sorted(own_rows) == list(range(5, 5 + own))
    assert sorted(sinks) == [token for token in tokens if apart and token < sink * size]
    assert sorted(past) == tokens[len(sinks) :]
    counts = (table[..., 0] >= 0).sum(1)
    assert counts.max() - counts.min() <= 1
