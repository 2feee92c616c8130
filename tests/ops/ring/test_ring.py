import copy
from functools import partial

import pytest
import torch

from kinetrope import ops
from kinetrope.runtime.context import targeting
from kinetrope.runtime.offline.tracer import tracing
from tests.ops.oracles import History, stale_ring
from tests.ops.support import (
    NEVER_SPLITTING,
    ROUTES,
    SPLITTING,
    Maker,
    assert_accurate,
    assert_same,
    names_of,
    noting_routes,
    route,
)

every_route = pytest.mark.parametrize("name", ROUTES)


def check(history, q, k, v, backward=False, **options):
    op, formula = partial(ops.ring_attention, ring=history.ring, **options), partial(history.attention, **options)
    assert_accurate(op, formula, [q, k, v], backward=backward)


@every_route
@pytest.mark.parametrize(
    ("window", "sink", "dilation", "frames", "clock", "seen"),
    [
        (1, 0, 1, 1, 5, []),
        (4, 0, 1, 1, 0, []),
        (4, 0, 1, 1, 3, [0, 1, 2]),
        (4, 0, 1, 1, 4, [1, 2, 3]),
        (4, 0, 1, 2, 9, [7, 8]),
        (4, 0, 1, 4, 9, []),
        (5, 2, 1, 1, 1, [0]),
        (5, 2, 1, 1, 9, [0, 1, 7, 8]),
        (5, 2, 1, 3, 9, [0, 1]),
        (9, 0, 4, 1, 16, [8, 12]),
        (9, 0, 4, 1, 17, [12, 16]),
        (8, 0, 4, 1, 16, [12]),
        (10, 3, 2, 1, 9, [0, 1, 2, 4, 6, 8]),
        (10, 3, 2, 2, 14, [0, 1, 2, 10, 12]),
        (3, 0, 7, 1, 10, []),
    ],
)
def test_which_frames_are_seen(window, sink, dilation, frames, clock, seen, name):
    """Frame g's value is 1 in channel g, and all scores are equal."""
    ring = stale_ring(window, 1, 1, 24, sink=sink, dilation=dilation)
    past, own = torch.eye(clock, 24)[None, :, None], torch.zeros(1, frames, 1, 24)
    with route(name):
        ring.append(past, past)
        out = ops.ring_attention(own, own, own, ring)
    assert [row.nonzero()[:, 0].tolist() for row in out[0, :, 0]] == [seen] * frames


@every_route
@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
def test_frames_that_are_held_but_not_seen_do_not_leak(junk, name):
    """The oldest frame is still in its slot when it leaves the window, and so is everything after a reset."""
    make, ring = Maker(), stale_ring(3, 2, 1, 8, streams=2)
    history, bad = History(ring), torch.full((2, 2, 1, 8), junk)
    with route(name):
        ring.append(bad, bad)
        history.append(bad, bad)
        ring.reset([1])
        history.frames[1] = []
        history.fill(make, [2, 0])
        for backward in (False, True):
            check(history, *(make(2, 2, 1, 8) for _ in "qkv"), backward)


@pytest.mark.parametrize("target", [NEVER_SPLITTING, SPLITTING], ids=["whole", "split"])
@pytest.mark.parametrize(("dtype", "causal_block"), [(torch.float32, None), (torch.float32, 20), (torch.bfloat16, 20)])
def test_many_tiles_with_a_clock_for_each_stream(dtype, causal_block, target, launches):
    make = Maker(dtype)
    history = History(stale_ring(9, 35, 1, 16, streams=3, sink=1, dtype=dtype)).fill(make, [0, 5, 20])
    with targeting(target):
        check(history, make(3, 24, 1, 16), make(3, 73, 1, 16), make(3, 73, 1, 16), extra=3, causal_block=causal_block)
    assert ("attention_merge_kernel" in names_of(launches)) == (target is SPLITTING)


@every_route
def test_queries_before_the_first_key_still_see_the_past(name):
    make = Maker()
    history = History(stale_ring(4, 2, 1, 8, streams=2)).fill(make, [3, 0])
    with route(name):
        for backward in (False, True):
            check(history, make(2, 7, 2, 8), make(2, 4, 1, 8), make(2, 4, 1, 8), backward, causal_block=1)


@every_route
@pytest.mark.parametrize("start", [2**31 - 3, 2**40])
def test_clocks_may_pass_32_bits(start, name):
    """A ring's behaviour repeats with the dilation, so an old stream must act as a young one in step with it."""
    make = Maker()
    young, old = (stale_ring(7, 2, 1, 8, sink=1, dilation=3) for _ in range(2))
    with route(name):
        History(young).fill(make, [30 + start % 6])
        old.load_state(young.state() | {"clock": torch.tensor([start])})
        for _ in range(5):
            k, v = make(1, 2, 1, 8), make(1, 2, 1, 8)
            assert_same(*(ops.ring_attention(k, k, v, ring) for ring in (old, young)))
            for ring in (old, young):
                ring.append(k, v)
    assert old.clock.item() == start + 5
    assert_same(old.read(0)[:2], young.read(0)[:2])


def test_only_visible_frames_are_read(launches):
    make = Maker()
    history = History(stale_ring(64, 3, 2, 8, sink=1, dilation=4)).fill(make, [10])
    with tracing() as traffic:
        ops.ring_attention(make(1, 3, 4, 8), make(1, 3, 2, 8), make(1, 3, 2, 8), history.ring)
    frame_bytes = 3 * 2 * 8 * 4
    used = {t.argument: (t.read, t.written) for t in traffic if t.argument.startswith("ring_")}
    assert used == dict.fromkeys(["ring_k", "ring_v"], (len(history.visible(0, 1)) * frame_bytes, 0))


@pytest.mark.parametrize(("window", "sink", "dilation"), [(16, 0, 1), (128, 0, 8), (21, 3, 1), (10, 3, 4), (2, 1, 9)])
def test_memory_is_bounded_and_never_moves(window, sink, dilation, backend):
    ring = ops.RingKV(window, 2, 3, 8, streams=2, sink=sink, dilation=dilation, dtype=torch.bfloat16)
    assert ring.nbytes <= 2 * (sink + -(-window // dilation)) * (2 * 2 * 3 * 8 * 2)

    def addresses():
        return [x.data_ptr() for x in (ring._keys, ring._values, ring.clock)]

    before = addresses()
    History(ring).fill(Maker(torch.bfloat16), [window + 3, 1])
    ring.load_state(ring.state())
    ring.reset()
    assert addresses() == before


def test_what_comes_out_is_a_copy(backend):
    ring = History(stale_ring(3, 2, 1, 8)).fill(Maker(), [2]).ring
    before = copy.deepcopy(ring.state())
    for x in (*ring.read(0), *ring.state().values()):
        x.fill_(7)
    assert_same(list(ring.state().values()), list(before.values()))


def test_a_state_holds_nothing_stale_and_survives_a_file(tmp_path, backend):
    ring = History(stale_ring(4, 2, 2, 8, streams=2)).fill(Maker(), [1, 6]).ring
    state = ring.state()
    assert all(x.is_contiguous() and x.isfinite().all() for x in state.values())
    torch.save(state, tmp_path / "state")
    other = stale_ring(4, 2, 2, 8, streams=3)
    other.load_state(torch.load(tmp_path / "state", weights_only=True), [2, 0])
    assert_same([*other.read(2), *other.read(0)], [*ring.read(0), *ring.read(1)])
    assert other.clock.tolist() == [6, 0, 1]


def test_a_copy_of_a_ring_goes_its_own_way(backend):
    make = Maker()
    history = History(stale_ring(3, 2, 1, 8)).fill(make, [4])
    History(copy.deepcopy(history.ring)).fill(make, [2])
    check(history, *(make(1, 2, 1, 8) for _ in "qkv"))


@every_route
@pytest.mark.parametrize("stream", [0, -1], ids=["skipped by dilation", "padding"])
def test_an_append_that_stores_nothing_overwrites_nothing(stream, name):
    make = Maker()
    ring = History(stale_ring(4, 2, 1, 8, dilation=2)).fill(make, [5]).ring
    before = ring.read(0)
    with route(name):
        ring.append(make(1, 2, 1, 8), make(1, 2, 1, 8), stream_ids=make.integers([stream]))
    assert_same(ring.read(0), before)


@every_route
def test_an_empty_batch_changes_nothing(name):
    ring, x = stale_ring(3, 2, 1, 8), torch.empty(0, 2, 1, 8)
    with route(name):
        for ids in (None, torch.empty(0, dtype=torch.int64)):
            ring.append(x, x, stream_ids=ids)
            assert ops.ring_attention(x, x, x, ring, stream_ids=ids).shape == x.shape
        ring.load_state(ring.state([]), [])
    assert ring.clock.tolist() == [0]


def test_more_streams_than_one_program_advances(backend):
    ring, x = stale_ring(2, 1, 1, 8, streams=70), torch.randn(67, 1, 1, 8)
    ring.append(x, x, stream_ids=torch.arange(69, 2, -1))
    assert ring.clock.tolist() == [0] * 3 + [1] * 67
    assert_same(ring.read(3)[0], x[-1])


@pytest.mark.parametrize("made_in_inference_mode", [False, True])
def test_a_ring_serves_both_inside_inference_mode_and_outside(made_in_inference_mode, backend):
    make = Maker()
    with torch.inference_mode(made_in_inference_mode):
        history = History(stale_ring(3, 4, 1, 8))
    with torch.inference_mode():
        history.fill(make, [2])
    history.fill(make, [2])
    check(history, *(make(1, 4, 1, 8) for _ in "qkv"), backward=True)
    history.ring.reset()
    assert history.ring.clock.item() == 0


def test_a_ring_describes_itself():
    ring = ops.RingKV(9, 5, 3, 16, streams=2, sink=1, dilation=4, dtype=torch.float16)
    assert repr(ring) == (
        "RingKV(window=9, frame_tokens=5, kv_heads=3, head_dim=16, streams=2, sink=1, dilation=4, "
        "dtype=torch.float16, device=cpu)"
    )
    assert_same(ring.clock, torch.zeros(2, dtype=torch.int64))


@pytest.mark.parametrize("causal_block", [None, 1])
def test_a_call_with_no_keys_of_its_own_reads_the_ring_in_place(causal_block):
    make = Maker()
    history = History(stale_ring(6, 2, 1, 8, streams=3, sink=1)).fill(make, [9, 0, 2])
    q, nothing = make(3, 2, 2, 8), make(3, 0, 1, 8)
    options = {"causal_block": causal_block, "return_lse": True}
    with noting_routes() as routes:
        found = ops.ring_attention(q, nothing, nothing, history.ring, **options)
    assert routes == ["sdpa"]
    torch.testing.assert_close(found, history.attention(q, nothing, nothing, **options))


@pytest.mark.parametrize("clock", [0, 5])
@pytest.mark.parametrize("spoiled", [0, 1], ids=["q", "k"])
def test_nan_in_one_new_token_reaches_the_result(spoiled, clock):
    ring, qkv = History(stale_ring(8, 1, 1, 8)).fill(Maker(), [clock]).ring, torch.randn(3, 1, 1, 1, 8)
    qkv[spoiled] = torch.nan
    assert ops.ring_attention(*qkv, ring).isnan().all()


def test_rewinding_brings_back_spare_frames_but_no_overwritten_one():
    for spare, held in ((0, [0, 7]), (2, [0, 5, 6, 7])):
        ring = History(stale_ring(4, 1, 1, 8, sink=1, spare=spare)).fill(Maker(), [10]).ring
        assert set(ring.state()) == {"keys", "values", "clock", "geometry"}
        ring.rewind(2)
        other = stale_ring(4, 1, 1, 8, sink=1, spare=spare)
        other.load_state(ring.state())
        assert ring.read(0)[2].tolist() == other.read(0)[2].tolist() == held


@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("spare", [0, 2])
def test_a_state_loads_into_a_ring_with_more_spare_frames(spare, dilation, backend):
    sizes, make = {"streams": 3, "sink": 1, "dilation": dilation}, Maker()
    history = History(stale_ring(5, 1, 1, 8, spare=spare, **sizes)).fill(make, [13, 3, 0])
    small, roomy = history.ring, stale_ring(5, 1, 1, 8, spare=8, **sizes)
    roomy.load_state(small.state())
    for stream in range(3):
        assert_same(roomy.read(stream), small.read(stream))

    qkv, later = [make(3, 1, 1, 8) for _ in "qkv"], make(3, 4, 1, 8)
    roomy.append(later, later)
    assert_accurate(lambda *qkv: ops.ring_attention(*qkv, roomy, at=small.clock), history.attention, qkv)
    with pytest.raises(ValueError, match="more `spare` frames"):  # it saw frames that the state did not bring
        ops.ring_attention(*qkv, roomy, at=torch.tensor([9, 3, 0]))
    roomy.rewind(4)
    assert_same(roomy.read(0), small.read(0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ring, x: ring.rewind(4), "frames must be from 0 to each stream's clock"),
        (lambda ring, x: ring.rewind(torch.tensor([-1])), "frames must be from 0 to each stream's clock"),
        (lambda ring, x: ring.rewind(torch.tensor([1, 1])), "frames must have shape"),
        (lambda ring, x: ring.rewind(1.0), "frames must be an int"),
        (lambda ring, x: ring.write_sinks(x, x), r"k must have shape \[1, 2, 1, 8\]"),
        (lambda ring, x: ring.load_state(stale_ring(4, 1, 1, 8, sink=2, spare=1).state()), "state must come from"),
        (lambda ring, x: ops.ring_attention(x, x, x, ring, at=4), "at must be a clock"),
        (lambda ring, x: ops.ring_attention(x, x, x, ring, at=-1), "at must be at least 0"),
        (lambda ring, x: ops.ring_attention(x, x, x, ring, at=torch.ones(1)), "at must have dtype"),
        (lambda ring, x: ops.ring_attention(x, x, x, ring, sink_q=x[0]), "sink_q must have shape"),
        (lambda ring, x: ops.RingKV(4, 1, 1, 8, spare=-1), "spare must be at least 0"),
    ],
)
def test_a_bad_read_or_write_names_its_argument_and_changes_nothing(call, message):
    ring = History(stale_ring(4, 1, 1, 8, sink=2)).fill(Maker(), [3]).ring
    before = list(ring.state().values())
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        call(ring, torch.ones(1, 1, 1, 8))
    assert_same(list(ring.state().values()), before)


def cut_scene(ring, x, frames, ids):
    ring.append(x, x, stream_ids=ids)
    ring.rewind(frames, stream_ids=ids)
    ring.write_sinks(x[:, :2], x[:, 2:4], stream_ids=ids)
    return ops.ring_attention(x, x, x, ring, stream_ids=ids, at=ring.clock[ids], sink_q=-x, return_lse=True)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_every_read_and_write_fits_in_one_graph(device, backend):
    make = Maker(device=device)
    rings = [
        History(stale_ring(6, 2, 1, 16, streams=3, sink=1, device=device)).fill(Maker(device=device), [9, 0, 2]).ring
        for _ in "ab"
    ]
    x, frames, ids = make(2, 6, 1, 16), make.integers([2, 1]), make.integers([2, 0])
    if device == "cpu":
        step = partial(torch.compile(cut_scene, fullgraph=True, backend="aot_eager"), rings[0], x, frames, ids)
    else:
        cut_scene(copy.deepcopy(rings[0]), x, frames, ids)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = cut_scene(rings[0], x, frames, ids)

        def step():
            graph.replay()
            return outputs

    for _ in range(3):
        torch.testing.assert_close(step(), cut_scene(rings[1], x, frames, ids))
        torch.testing.assert_close(rings[0].state(), rings[1].state())
        frames.copy_(frames.flip(0))
