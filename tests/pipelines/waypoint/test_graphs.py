"""A step is one fixed piece of device work: captured, compiled, or run where nothing can be read."""

import gc
from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode

import kinetrope
from kinetrope.pipelines.graphs import Graphs
from tests.models.waypoint import tiny
from tests.models.waypoint.tiny import assert_equal
from tests.pipelines import fake_cuda

CPU = torch.device("cpu")


@pytest.fixture
def captured(monkeypatch):
    return fake_cuda.install(monkeypatch)


def session(pool):
    """Every kind of call, with each graph first met while other worlds are under way. Outputs are kept, not copied."""
    a = pool.open(1)
    outputs = [pool.step([a], [tiny.control(0)])]
    b, c = pool.open(2), pool.open(3)
    outputs.append(pool.prime([c, b], [tiny.image(0), tiny.image(1, (4, 9, 16, 3))]))
    for i in range(6):
        worlds = [[a, b], [c, a], [b]][i % 3]
        outputs.append(pool.step(worlds, [tiny.control(i + world.seed) for world in worlds]))
    saved = pool.snapshot(a)
    outputs.append(pool.step_latents([a]))
    pool.close(b)
    pool.restore(saved, into=c)
    outputs.append(pool.step([pool.open(4), c]))
    outputs.append(pool.prime([a, c], [tiny.image(2, (36, 64, 3)), tiny.image(3)]))
    return outputs, tiny.everything(pool)


def test_graphs_give_what_eager_calls_give(captured):
    pool = tiny.pool(3)
    pool._graphs = Graphs(CPU)
    assert_equal(session(pool), session(tiny.pool(3)))
    # A step of one; a decoder's start, for 4 worlds; priming; a step of two; latents alone.
    assert [graph.replays for graph in captured] == [3, 4 * 3, 2, 5, 1]


def test_a_graph_holds_the_kernels_and_belongs_to_its_backend(captured, launches):
    pools = tiny.pool(n_layers=1), tiny.pool(n_layers=1)
    pools[0]._graphs = Graphs(CPU)
    worlds = [pool.open() for pool in pools]
    for _ in range(2):
        assert_equal(*(pool.step_latents([world]) for pool, world in zip(pools, worlds, strict=True)))
    assert {"kinetrope::ring_attention", "kinetrope::ring_append"} <= {call[0].name() for call in captured[0].calls}
    with kinetrope.backend("torch"):
        pools[0].step_latents(worlds[:1])
    assert [graph.replays for graph in captured] == [2, 1]


def test_a_failed_capture_leaves_the_world_usable(captured, monkeypatch):
    pool, eager = tiny.pool(), tiny.pool()
    pool._graphs = Graphs(CPU)
    world = pool.open()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(pool.taehv, "decode", Mock(side_effect=torch.OutOfMemoryError))
        pool.step([world])
    assert_equal(tiny.play(pool, world, 1), tiny.play(eager, eager.open(), 1))


def test_a_failed_capture_of_the_decoder_alone_leaves_every_world_usable(captured, monkeypatch):
    pool, eager = tiny.pool(capacity=2), tiny.pool(capacity=2)
    old, twin = pool.open(1), eager.open(1)
    pool.step([old]), eager.step([twin])
    pool._graphs, decode = Graphs(CPU), pool.taehv.decode

    def fails_for_one_world(latents, **options):
        if len(latents) == 1:
            raise torch.OutOfMemoryError
        return decode(latents, **options)

    worlds = [pool.open(2), old]
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(pool.taehv, "decode", fails_for_one_world)
        pool.step(worlds)
    assert_equal(pool.step(worlds), eager.step([eager.open(2), twin]))


def test_the_stand_in_shows_the_faults_of_real_graphs(captured):
    held, graph = {"state": torch.zeros(1)}, torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = held["state"].add_(1) * 2
    assert held["state"] == 0 and output.isnan()
    graph.replay()
    assert output == 2
    held["state"] = torch.full((1,), 10.0)
    graph.replay()
    assert output == 4 and held["state"] == 10
    with pytest.raises(RuntimeError, match="not permitted"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        int(output)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_graphs_give_what_eager_calls_give(backend, dtype):
    pool = tiny.pool(3, "cuda", dtype)
    assert_equal(session(pool), session(tiny.pool(3, "cuda", dtype, cuda_graphs=False)))
    assert len(pool._graphs._replays) == 5


@pytest.mark.gpu
def test_replays_neither_wait_for_the_gpu_nor_take_more_of_it():
    pool = tiny.pool(device="cuda")
    world = pool.open()
    tiny.play(pool, world, 2)
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2000):
            pool.step([world])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_allocated() == before


def test_nothing_is_read_back_to_the_host(backend):
    """Tensors on the meta device have no values, so any read raises."""
    pool = tiny.pool(2, device="meta")
    worlds = [pool.open(), pool.open()]
    pool.prime(worlds[:1], [tiny.image()])
    frames = pool.step(worlds, noise=torch.zeros(2, *pool.model.config.latent_shape))
    assert frames.is_meta and frames.shape == (2, 4, *tiny.FRAME_SIZE, 3)


@pytest.mark.parametrize(
    ("backend", "compiler"),
    [
        pytest.param("triton", "eager", marks=pytest.mark.slow),
        pytest.param("torch", "aot_eager", marks=pytest.mark.thorough),
        pytest.param("triton", "inductor", marks=pytest.mark.thorough),
    ],
    indirect=["backend"],
)
def test_a_step_compiles_whole_and_once(backend, compiler):
    torch.compiler.reset()
    ours, eager = (tiny.pool(2, scheduler_sigmas=[1.0, 0.0]).pipeline for _ in range(2))
    counter = CompileCounterWithBackend(compiler)
    step = torch.compile(ours.step, backend=counter, fullgraph=True)
    for slot in (1, 1, 0, 1, 1, 1, 1):  # both rings of stream 1 wrap
        inputs = torch.tensor([slot]), torch.randn(1, 259), torch.randn(1, *ours.model.config.latent_shape)
        latents, frames = step(*inputs)
        with kinetrope.backend("torch"):
            expected_latents, expected_frames = eager.step(*inputs)
        torch.testing.assert_close(latents, expected_latents)
        torch.testing.assert_close(frames, expected_frames, rtol=0, atol=1)
    assert counter.frame_count == 1 and ours.state.clock.tolist() == [1, 6]


class Work(TorchFunctionMode):
    """Counts calls of torch by the shapes that they make."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.counts[func.__name__, *(tuple(tensor.shape) for tensor in fake_cuda.tensors_in(result))] += 1
        return result


def live_memory():
    gc.collect()
    objects = gc.get_objects()
    return sum(x.untyped_storage().nbytes() for x in objects if type(x) is torch.Tensor), len(objects)


@pytest.mark.parametrize("steps", [44, pytest.param(2000, marks=pytest.mark.thorough)])
def test_work_and_memory_stay_flat(steps):
    pool = tiny.pool()
    world, works, memory = pool.open(), [Work(), Work()], []
    for work, step in zip(works, (20, steps), strict=True):  # the rings stand alike every 12 steps
        while world.clock < step - 1:
            tiny.play(pool, world, 1)
        memory.append(live_memory())
        with work:
            tiny.play(pool, world, 1)
    assert works[0].counts == works[1].counts and len(works[0].counts) > 20
    counted = 3 * len(works[0].counts)
    assert memory[1][0] == memory[0][0] and memory[1][1] <= memory[0][1] + counted
    assert pool.step_latents([world]).isfinite().all()
