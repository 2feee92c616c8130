"""A ring driven through random histories, beside a plain list of frames."""

from functools import partial

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from kinetrope import ops
from tests.ops.oracles import History, Lost, finite, stale_ring
from tests.ops.support import (
    ROUTES,
    Maker,
    assert_accurate,
    assert_attention_gradients,
    assert_same,
    dtypes,
    examples,
    lay_out,
    layouts,
    route,
    targets,
    unreadable,
)

STREAMS = 3
streams = st.integers(0, STREAMS - 1)
distinct = st.lists(streams, unique=True, min_size=1)
padded = st.lists(st.sampled_from([*range(STREAMS), -1, -2]), unique=True, min_size=1, max_size=3)
# A number is a batch with no stream_ids.
batches = st.integers(1, STREAMS) | padded.map(lambda ids: [max(stream, -1) for stream in ids])


class Rollouts(RuleBasedStateMachine):
    def __init__(self, routes):
        super().__init__()
        self.routes = routes

    @initialize(
        span=st.integers(1, 7),
        sink=st.integers(0, 3),
        dilation=st.integers(1, 4),
        spare=st.sampled_from([0, 1, 5]),
        frame_tokens=st.sampled_from([1, 2, 5]),
        kv_heads=st.integers(1, 2),
        clocks=st.lists(st.integers(0, 20), min_size=STREAMS, max_size=STREAMS),
        dtype=dtypes,
        tiles=targets,
    )
    def create(self, span, sink, dilation, spare, frame_tokens, kv_heads, clocks, dtype, tiles):
        options = {"streams": STREAMS, "sink": sink, "dilation": dilation, "spare": spare, "dtype": dtype}
        self.ring = stale_ring(sink + span, frame_tokens, kv_heads, 16, **options)
        self.make, self.target = Maker(dtype), tiles
        self.history = History(self.ring).fill(self.make, clocks)
        self.saved = self.ring.state([0]), self.history.state(0)

    def tokens(self, batch, length, layout, group=1):
        rows = batch if isinstance(batch, int) else len(batch)
        return lay_out(self.make(rows, length, group * self.ring.kv_heads, 16), layout)

    def route(self, data):
        return route(data.draw(st.sampled_from(self.routes)), self.target)

    @staticmethod
    def ids(batch, dtype=torch.int64):
        return (None, None) if isinstance(batch, int) else (batch, torch.tensor(batch, dtype=dtype))

    @rule(data=st.data(), batch=batches, count=st.sampled_from([1, 2, 3, 0, 8, 23]), layout=layouts)
    def append(self, data, batch, count, layout):
        k, v = (self.tokens(batch, count * self.ring.frame_tokens, form) for form in (layout, "contiguous"))
        ids, stream_ids = self.ids(batch)
        with self.route(data):
            self.ring.append(k, v, stream_ids=stream_ids)
        self.history.append(k, v, ids)

    @rule(
        data=st.data(),
        batch=batches,
        queries=st.integers(1, 9),
        group=st.integers(1, 2),
        extra=st.sampled_from([0, 1, 6]),
        causal_block=st.sampled_from([None, 1, 4]),
        scale=st.sampled_from([None, -0.1]),
        layout=layouts,
        return_lse=st.booleans(),
        moved=st.booleans(),
        backward=st.sampled_from([False, False, True]),
    )
    def attend(self, data, batch, queries, group, layout, moved, backward, **options):
        count = data.draw(st.integers(0, self.ring.window - self.ring.sink + 2))
        length = count * self.ring.frame_tokens + options["extra"]
        inputs = [self.tokens(batch, queries, layout, group), *(self.tokens(batch, length, layout) for _ in "kv")]
        inputs += [self.tokens(batch, queries, layout, group)] * moved
        ids, stream_ids = self.ids(batch, torch.int32)

        def op(q, k, v, sink_q=None):
            return ops.ring_attention(q, k, v, self.ring, stream_ids=stream_ids, sink_q=sink_q, **options)

        with self.route(data):
            judge = assert_attention_gradients if backward else assert_accurate
            judge(finite(op), finite(partial(self.history.attention, ids=ids, **options)), inputs)

    @rule(data=st.data(), batch=batches, count=st.integers(1, 2))
    def attend_at_an_earlier_clock(self, data, batch, count):
        inputs = [self.tokens(batch, count * self.ring.frame_tokens, "contiguous") for _ in "qkv"]
        ids, stream_ids = self.ids(batch)
        rows = ids or range(batch)
        at = [
            max(len(self.history.frames[stream]) - data.draw(st.sampled_from([1, 0, 2, 4, -1])), 0) for stream in rows
        ]
        op = partial(ops.ring_attention, ring=self.ring, stream_ids=stream_ids, at=torch.tensor(at))
        lost = [self.is_lost(stream, count, clock) for stream, clock in zip(rows, at, strict=True)]
        name = data.draw(st.sampled_from(self.routes))
        with route(name, self.target):
            if not any(lost):
                assert_accurate(op, partial(self.history.attention, ids=ids, at=at), inputs)
                return
            if name != "unreadable":
                with pytest.raises(ValueError, match=r"^at must be a clock whose frames"):
                    op(*inputs)
            with unreadable():
                assert op(*inputs).isnan().flatten(1).all(1).tolist() == lost

    def is_lost(self, stream, count, at):
        try:
            self.history.visible(stream, count, at)
        except Lost:
            return True
        return False

    @rule(data=st.data(), batch=batches, as_int=st.booleans())
    def rewind(self, data, batch, as_int):
        ids = list(range(batch)) if isinstance(batch, int) else batch
        counts = [min(data.draw(st.sampled_from([1, 0, 2, 3, 9])), len(self.history.frames[stream])) for stream in ids]
        counts = [min(counts)] * len(ids) if as_int else counts
        with self.route(data):
            self.ring.rewind(counts[0] if as_int else torch.tensor(counts), stream_ids=torch.tensor(ids))
        for stream, count in zip(ids, counts, strict=True):
            if stream >= 0:
                self.history.rewind(stream, count)

    @rule(data=st.data(), batch=batches, layout=layouts)
    def write_sinks(self, data, batch, layout):
        k, v = (self.tokens(batch, self.ring.sink * self.ring.frame_tokens, layout) for _ in "kv")
        ids, stream_ids = self.ids(batch)
        with self.route(data):
            self.ring.write_sinks(k, v, stream_ids=stream_ids)
        self.history.write_sinks(k, v, ids)

    @rule(batch=batches, as_tensor=st.booleans())
    def reset(self, batch, as_tensor):
        ids, stream_ids = self.ids(batch)
        self.ring.reset(stream_ids if as_tensor else ids)
        for stream in {*(ids or range(STREAMS))} - {-1}:
            self.history.rewind(stream, len(self.history.frames[stream]))

    @rule(source=streams, destination=streams)
    def swap_with_saved(self, source, destination):
        (state, frames), self.saved = self.saved, (self.ring.state([source]), self.history.state(source))
        self.ring.load_state(state, [destination])
        self.history.load_state(frames, destination)

    @rule(sources=distinct, order=st.permutations(range(STREAMS)))
    def fork(self, sources, order):
        destinations = order[: len(sources)]
        self.ring.load_state(self.ring.state(torch.tensor(sources)), torch.tensor(destinations))
        copies = [self.history.state(source) for source in sources]
        for destination, frames in zip(destinations, copies, strict=True):
            self.history.load_state(frames, destination)

    @invariant()
    def holds_what_can_be_seen(self):
        assert self.ring.clock.tolist() == [len(frames) for frames in self.history.frames]
        for stream, frames in enumerate(self.history.frames):
            k, v, numbers = self.ring.read(stream)
            numbers = numbers.tolist()
            stored = (g for g in range(len(frames)) if g < self.ring.sink or g % self.ring.dilation == 0)
            assert numbers == [g for g in stored if g not in self.history.gone[stream]]
            assert_same([k, v], [torch.cat([k[:0], *(frames[n][side] for n in numbers)]) for side in (0, 1)])


@pytest.mark.parametrize("routes", [*((name,) for name in ROUTES), ROUTES], ids=[*ROUTES, "mixed"])
@pytest.mark.hypothesis
def test_random_histories(routes):
    run_state_machine_as_test(lambda: Rollouts(routes), settings=examples(20, stateful_step_count=24))
