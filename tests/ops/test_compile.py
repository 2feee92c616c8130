"""The ops under `torch.compile(fullgraph=True)`."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import kinetrope
from kinetrope import ops
from kinetrope.runtime.launch import recording
from tests.ops import oracles
from tests.ops.calls import NAMES, build
from tests.ops.support import Maker, assert_accurate, assert_same, matmul_precision, with_a_backward

ONE_OF_EACH = (
    "rope-head_norm",
    "residual_adaln",
    "attention-causal",
    "varlen_attention",
    "ring_attention",
    "downsample",
)


def calls(first, others=pytest.mark.slow):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[] if name in first else others) for name in NAMES]
    )


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, compiler="aot_eager", **options):
    counter = CompileCounterWithBackend(compiler)
    return torch.compile(function, fullgraph=True, backend=counter, **options), counter


@calls((*ONE_OF_EACH, "rope-token_norm", "pixel_unshuffle-channels_last"))
@pytest.mark.in_turn("backend")
def test_forward_and_backward(name, backend):
    call = build(name)
    function, counter = compiled(call.function)
    call = call._replace(function=function)
    assert_accurate(lambda *_: call.op(*call.leaves()), call.plain, call.tensors, exact=call.exact)
    call.check(backward=True)
    assert counter.frame_count == 1


@calls(("rope", "adaln"))
@pytest.mark.in_turn("backend")
def test_one_graph_serves_all_lengths(name, backend):
    function, counter = compiled(build(name, n=1).function, dynamic=True)
    counts = []
    for n in (7, 9, 11):
        build(name, n)._replace(function=function).check()
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1] or name.startswith("downsample")  # grids are fixed in a graph


@pytest.mark.slow
@calls(ONE_OF_EACH, pytest.mark.thorough)
@with_a_backward
@pytest.mark.in_turn("backend")
def test_backward_with_dynamic_shapes(name, backend):
    function, counter = compiled(build(name, n=1).function, dynamic=True)
    counts = []
    for n in (7,) if name.startswith("downsample") else (7, 9):
        build(name, n)._replace(function=function).check(backward=True)
        counts.append(counter.frame_count)
    assert counts[0] == counts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "rope-token_norm", "pixel_unshuffle-channels_last"])
@pytest.mark.in_turn("backend")
def test_inductor(name, backend):
    call = build(name, layout="transposed")
    call = call._replace(function=compiled(call.function, "inductor")[0])
    call.check()
    call.check(backward=True)


@pytest.mark.parametrize(
    ("compiler", "dynamic"),
    [
        ("aot_eager", False),
        pytest.param("aot_eager", True, marks=pytest.mark.slow),
        pytest.param("inductor", False, marks=pytest.mark.slow),
    ],
)
@pytest.mark.in_turn("backend")
def test_one_graph_serves_a_ring_as_it_fills_and_wraps(compiler, dynamic, backend):
    make, ring = Maker(), oracles.stale_ring(5, 2, 1, 8, streams=3, sink=1, dilation=2)
    history = oracles.History(ring)

    def step(q, k, v, ids, finished):
        ring.reset(finished)
        out = ops.ring_attention(q, k, v, ring, stream_ids=ids)
        ring.append(k, v, stream_ids=ids)
        return out

    step, counter = compiled(step, compiler, dynamic=dynamic)
    for clock in range(10):
        ids, finished = [[2, 0], [-1, 2], [2, 1]][clock % 3], [0 if clock == 5 else -1]
        if clock == 5:
            history.frames[0] = []
        q, k, v = make(2, 2, 2, 8), make(2, 2, 1, 8), make(2, 2, 1, 8)
        assert_accurate(
            lambda *qkv, ids=ids, finished=finished: step(*qkv, make.integers(ids), make.integers(finished)),
            lambda *qkv, ids=ids: history.attention(*qkv, ids=ids),
            [q, k, v],
        )
        history.append(k, v, ids)
    assert ring.clock.tolist() == [len(frames) for frames in history.frames]
    assert counter.frame_count == 1


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.in_turn("backend", compiler="inductor")
def test_appending_in_the_graph_never_gives_a_wrong_gradient(compiler, backend):
    make, ring = Maker(), oracles.stale_ring(3, 4, 1, 8)
    history = oracles.History(ring).fill(make, [4])

    def step(q, k, v):
        out = ops.ring_attention(q, k, v, ring)
        ring.append(k, v)
        return out

    try:
        inputs = [make(1, 4, 1, 8) for _ in "qkv"]
        assert_accurate(compiled(step, compiler)[0], history.attention, inputs, backward=True)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)


def test_the_rings_of_all_layers_share_a_graph(backend):
    function, counter = compiled(lambda x, ring: ring.append(x, x))
    for ring in [ops.RingKV(3, 2, 1, 8) for _ in range(3)]:
        x = torch.randn(1, 2, 1, 8)
        function(x, ring)
        assert_same(ring.read(0)[0], x[0])
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", ["adaln", "attention"])
def test_a_change_of_backend_is_honoured(name):
    call = build(name)
    call = call._replace(function=compiled(call.function)[0])
    for backend in ("auto", "triton", "torch", "triton"):
        with kinetrope.backend(backend), recording() as launched:
            call.op()
        assert any(launch.is_triton for launch in launched) == (backend == "triton")


def test_a_change_of_tf32_is_honoured(launches):
    call = build("attention")
    call = call._replace(function=compiled(call.function)[0])
    for precision in ("ieee", "tf32", "ieee"):
        with matmul_precision(precision):
            call.op()
        assert launches[-1].arguments["FORM"].precision == precision


def test_tables_and_modules_compile(backend):
    grids = [(2, 4), (2, 2)]
    norm, merge = ops.AdaLN(16, affine=True), ops.PixelShuffleDownsample()
    rotary = ops.RotaryEmbedding([torch.rand(4, dtype=torch.float64)])

    def model(x, packed):
        q = norm(x).unflatten(-1, (2, 8))
        q, _ = ops.rope(q, None, *ops.rope_table_2d(grids, 8))
        q, _ = rotary(q, None, *rotary.table(torch.arange(len(x))[:, None]))
        return merge(q.flatten(1), packed)

    x, packed = torch.randn(12, 16), ops.PackedGrids(grids)
    with torch.no_grad():
        assert_same(compiled(model)[0](x, packed), model(x, packed))


@pytest.mark.parametrize("backend_name", ["torch", "triton"])
def test_bad_arguments_are_still_named(backend_name):
    function = torch.compile(ops.adaln, backend="aot_eager")
    with kinetrope.backend(backend_name), pytest.raises(ValueError, match="scale must have shape"):
        function(torch.randn(2, 5, 8), torch.randn(3, 8))
