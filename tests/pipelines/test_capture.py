"""No graph may outlive the cuBLAS workspace that it points at."""

import gc
import weakref

import pytest
import torch

from kinetrope.pipelines.graphs import Capturer, Graphs
from tests.pipelines import fake_cuda


def failing():
    raise torch.OutOfMemoryError


def test_a_stream_has_one_owner_until_its_last_graph_is_gone(monkeypatch):
    graphs = fake_cuda.install(monkeypatch)
    replays = [Capturer().capture(lambda: torch.ones(1))[0] for _ in range(40)]
    streams = [graph.stream for graph in graphs]
    assert len(set(streams)) == 40
    del replays[7]
    Capturer().capture(lambda: torch.ones(1))
    assert graphs[-1].stream is streams[7]


def test_a_failed_capture_is_destroyed_only_with_the_others(monkeypatch):
    fake_cuda.install(monkeypatch)
    capturer = Capturer()
    with pytest.raises(torch.OutOfMemoryError):
        capturer.capture(failing)
    failed = weakref.ref(capturer._graphs[0])
    gc.collect()
    assert failed() is not None
    del capturer
    gc.collect()
    assert failed() is None


def test_dropped_graphs_are_not_collected_during_a_capture(monkeypatch):
    fake_cuda.install(monkeypatch)

    def drop_one_and_allocate():
        dropped = Capturer()
        dropped.circle, watched = dropped, weakref.ref(dropped)
        del dropped
        [[] for _ in range(3 * gc.get_threshold()[0] * gc.get_threshold()[1])]
        return watched() is not None

    assert Capturer().capture(drop_one_and_allocate)[1]
    with pytest.raises(torch.OutOfMemoryError):
        Capturer().capture(failing)
    assert gc.isenabled()


def workspaces():
    """The allocator's blocks that are large enough to be one, by address, with their pools."""
    gc.collect()
    return {
        block["address"]: tuple(segment["segment_pool_id"])
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] == "active_allocated" and block["size"] >= 2**20
    }


@pytest.mark.gpu
def test_live_graphs_keep_their_workspaces():
    ids, x = torch.zeros(1, dtype=torch.long, device="cuda"), torch.eye(64, device="cuda")

    def square(ids, x):
        if len(x) != 64 and torch.cuda.is_current_stream_capturing():
            failing()
        return (x @ x,)

    square(ids, x)
    theirs, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        square(ids, x)
    with torch.cuda.graph(theirs, stream=stream):
        (their_result,) = square(ids, x)
    before, ours = workspaces(), Graphs(x.device)
    replay = ours.get(square, ids, x)
    held = workspaces()
    assert (0, 0) not in [pool for address, pool in held.items() if address not in before], "outside the graph's pool"

    with pytest.raises(torch.OutOfMemoryError):
        ours.get(square, ids, x[:8, :8])
    for _ in range(40):  # more than torch has streams
        Graphs(x.device).get(square, ids, x)
    assert held.items() <= workspaces().items()
    torch.cuda.empty_cache()
    theirs.replay()
    assert torch.equal(their_result, x) and torch.equal(replay(ids, 2 * x)[0], 4 * x)
