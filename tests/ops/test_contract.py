"""What every op promises, whatever it computes."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import kinetrope
from kinetrope import ops
from kinetrope.runtime.context import replanning, watching
from kinetrope.runtime.launch import Launch, recording
from kinetrope.verify.accuracy import outputs_of
from tests.ops import oracles
from tests.ops.calls import NAMES, build, every_call
from tests.ops.support import DENSE_ROWS, DTYPES, Maker, assert_accurate, assert_same, route, with_a_backward


def given_tensors(call):
    ring = call.others.get("ring")
    held = [] if ring is None else [ring._keys, ring._values, ring.clock]
    return [*call.tensors, *(x for x in call.others.values() if isinstance(x, torch.Tensor)), *held]


def memory_of(x):
    return torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())


@every_call
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.in_turn("dtype")
def test_values(name, dtype, backend):
    build(name, dtype=dtype).check()


@every_call
def test_twins_compute_float64_in_float64_and_kernels_refuse_it(name):
    call = build(name, dtype=torch.float64)
    tensors = [x.double() / 3 for x in call.tensors]  # thirds, which float32 cannot hold
    for result, oracle in zip(call.op(*tensors), outputs_of(call.plain(*tensors)), strict=True):
        assert result.dtype is torch.float64
        # Nearer than anything that has been through float32 can be.
        assert (result - oracle).abs().max() < (oracle.float() - oracle).abs().mean()
    with kinetrope.backend("triton"), pytest.raises(TypeError, match="float64"):
        call.op()


@pytest.mark.parametrize(
    "name", ["rope", "rope-head_norm", "rope-token_norm", "adaln", "adaln-indexed", "gated_residual"]
)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.in_turn("dtype")
def test_results_are_rounded_once(name, dtype, backend):
    call = build(name, dtype=dtype)
    assert_same(call.op(), [y.to(dtype) for y in call.op(*(x.float() for x in call.tensors))])


@every_call
@pytest.mark.parametrize("layout", ["contiguous", "gaps"])
@pytest.mark.in_turn("layout")
def test_inputs_are_neither_changed_nor_returned(name, layout, backend):
    call = build(name, layout=layout)
    memories = [memory_of(x) for x in given_tensors(call)]
    before = [memory.clone() for memory in memories]
    for output in call.op():
        output.zero_()
    assert_same(memories, before)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: ops.rope(x, None, *[torch.empty(4, 0)] * 2)[0],
        lambda x: ops.gated_residual(x[0], x[1]),
        lambda x: ops.pixel_shuffle(x, 1),
        lambda x: ops.pixel_unshuffle(x, 1),
        lambda x: ops.pixel_shuffle_downsample(x[0, 0], [(2, 2)], 1),
    ],
    ids=["rope", "gated_residual", "pixel_shuffle", "pixel_unshuffle", "downsample"],
)
def test_a_call_with_nothing_to_do_still_returns_a_copy(op, backend):
    x = torch.ones(2, 4, 4, 8)
    op(x).zero_()
    assert x.all()


CHANGES = [{"layout": "padded"}, {"layout": "gaps"}, {"dtype": torch.float16}, {"n": 1}, {"seed": 1}]


@pytest.mark.parametrize("name", ["rope-head_norm", "residual_adaln", "pixel_shuffle"])  # one dispatcher serves all
@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_a_plan_serves_only_the_calls_that_it_was_made_for(name, change, launches):
    build(name).op()
    call = build(name, **change)
    with replanning():  # which starts with no plans
        expected = call.op()
    assert_same(call.op(), expected)


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_traced_graph_does_not_keep_the_clock(name):
    ring, x = oracles.stale_ring(3, 2, 1, 8), torch.randn(1, 2, 1, 8)
    with route(name):
        graph = make_fx(lambda x: ops.ring_attention(x, x, x, ring))(x)
        history = oracles.History(ring).fill(Maker(), [4])
        assert_accurate(graph, lambda x: history.attention(x, x, x), [x])


@every_call
def test_empty_inputs_give_empty_results_and_gradients(name):
    for backend in ("torch", "unreadable", "triton"):
        with route(backend):
            call = build(name, n=0)
            leaves = call.leaves()
            outputs = call.op(*leaves)
            assert [y.shape for y in outputs] == [y.shape for y in outputs_of(call.plain(*leaves))]
            assert not any(y.numel() for y in outputs)
            grads = torch.autograd.grad(outputs, leaves, outputs)
            assert_same(grads, [torch.zeros_like(x) for x in leaves])


@pytest.mark.parametrize("name", [name for name in NAMES if "channels_last" not in name])
def test_kernels_read_views_where_they_lie(name):
    def spy(launch, run):
        return lambda *tensors: seen.update(x.data_ptr() for x in launch.named(tensors).values())

    for layout in DENSE_ROWS:
        call, seen = build(name, layout=layout), set()
        with kinetrope.backend("triton"), watching(Launch, spy):
            call.op()
        copied = [x for x in given_tensors(call) if x.data_ptr() not in seen]
        # A few numbers for each token are not worth strides of their own.
        small = [call.inputs.get("q_mean_square"), call.inputs.get("k_mean_square"), call.others.get("chosen")]
        assert all(any(x is each for each in small) for x in copied)


def test_append_reads_views_where_they_lie():
    def spy(launch, run):
        return lambda *tensors: seen.update(x.data_ptr() for x in launch.named(tensors).values())

    k, v = torch.randn(1, 2, 2, 4, 8).transpose(2, 3).unbind(1)
    seen = set()
    with kinetrope.backend("triton"), watching(Launch, spy):
        ops.RingKV(3, 2, 2, 8).append(k, v)
    assert {k.data_ptr(), v.data_ptr()} <= seen


@every_call
def test_a_call_repeats_exactly_whatever_the_autocast_the_mode_and_the_default_dtype_and_device(name, backend, request):
    expected = build(name).op()
    with torch.inference_mode():
        call = build(name)
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float64)
        with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
            assert_same(call.op(), expected)


@every_call
@with_a_backward
def test_no_value_is_read_on_the_host(name, backend):
    """Meta tensors have no values, so a read raises. Building the ring's call also appends."""
    expected = build(name, n=1).op()
    call = build(name, n=1, device="meta")
    leaves = call.leaves()
    with recording() as launched:
        call.op()
        outputs = call.op(*leaves)
        grads = torch.autograd.grad(outputs, leaves, outputs)
    assert bool(launched) == (backend == "triton")
    assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in expected]
    assert [grad.shape for grad in grads] == [x.shape for x in leaves]


@every_call
def test_fake_tensors_get_the_real_layout(name, backend):
    call = build(name, layout="transposed")
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = call.op(*map(mode.from_tensor, call.tensors))
    assert [(y.shape, y.stride(), y.dtype) for y in fakes] == [(y.shape, y.stride(), y.dtype) for y in call.op()]


def test_resetting_reads_no_value_on_the_host():
    ring = oracles.stale_ring(3, 2, 1, 8, streams=2, device="meta")
    ring.reset(Maker(device="meta").integers([1, -1]))
    ring.reset()
    assert ring.clock.is_meta
