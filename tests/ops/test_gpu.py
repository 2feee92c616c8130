"""What only a GPU can show. The tests that take `device` also run on the CPU, so that their logic is known good."""

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.runtime.launch import recording
from kinetrope.verify.accuracy import compare, worst
from kinetrope.verify.cases import CASES, select
from kinetrope.verify.check import check, verify_case
from kinetrope.verify.problem import Filler
from tests import formulas
from tests.ops import oracles
from tests.ops.calls import build, every_call
from tests.ops.support import DTYPES, Maker, assert_accurate, assert_same, judge, matmul_precision

gpu = pytest.mark.gpu
devices = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=gpu)]
)


def capture(function, device):
    """A function that replays `function` and returns its outputs. On the CPU it just calls it again."""
    if device == "cpu":
        function()
        return function
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()  # compiles
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = function()

    def replay():
        graph.replay()
        return outputs

    return replay


@gpu
@every_call
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(name, dtype, backend):
    call = build(name, n=23, dtype=dtype, layout="fused", device="cuda")
    call.check()
    call.check(backward=True)


@gpu
@every_call
def test_auto_runs_the_kernels(name):
    call = build(name, device="cuda")
    with kinetrope.backend("auto"), recording() as launched:
        call.op()
    assert bool(launched) == (name != "attention")


@devices
@every_call
@pytest.mark.in_turn("name", device="cpu")
def test_graph_replay_sees_new_inputs(name, device, backend):
    call = build(name, dtype=torch.bfloat16, device=device)
    replay = capture(call.op, device)
    for x in call.tensors:
        x.copy_(x.roll(1, -1))
    assert_same(replay(), call.op())


@devices
def test_graph_replay_across_a_ring_wrap(device, backend):
    make = Maker(torch.bfloat16, device=device)
    ring = oracles.stale_ring(6, 24, 2, 64, streams=3, sink=1, dilation=2, dtype=make.dtype, device=device)
    q, k, v, ids = make(2, 24, 4, 64), make(2, 24, 2, 64), make(2, 24, 2, 64), make.integers([0, 1])

    def step():
        out = ops.ring_attention(q, k, v, ring, stream_ids=ids)
        ring.append(k, v, stream_ids=ids)
        return out

    replay, history = capture(step, device), oracles.History(ring)
    ring.reset()
    for clock in range(15):
        streams = [[2, 0], [-1, 2], [2, 1]][clock % 3]
        ids.copy_(make.integers(streams))
        for x in (q, k, v):
            x.copy_(make(*x.shape))
        plain, oracle = (
            history.attention(q, k, v, ids=streams),
            history.attention(q.double(), k.double(), v.double(), ids=streams),
        )
        assert judge(replay(), plain, oracle).passed
        history.append(k, v, streams)
    assert ring.clock.tolist() == [5, 5, 15]


@devices
@every_call
@pytest.mark.in_turn("name", device="cpu")
def test_one_plan_serves_aligned_and_misaligned_pointers(name, device, launches):
    for layout in ("contiguous", "offset", "contiguous", "offset"):
        call = build(name, dtype=torch.bfloat16, layout=layout, device=device)
        assert worst(compare(call.op, call.plain, call.tensors, exact=call.exact)).passed


@gpu
@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_real_shapes(case):
    checks = verify_case(case, torch.bfloat16, torch.device("cuda"), real=True)
    if checks[-1].absent:
        pytest.skip(f"it {checks[-1].absent}")
    assert all(each.passed for each in checks), checks


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_call
def test_a_second_device(name, launches):
    with torch.cuda.device(0):
        for device in ("cuda:0", "cuda:1", "cuda:1"):
            call = build(name, device=device)
            call.check()
            call.check(backward=True)
            assert call.op()[0].device == torch.device(device)
            assert torch.cuda.current_device() == 0


@gpu
def test_float32_follows_the_tf32_setting(launches):
    inputs, results = [Maker(device="cuda", seed=seed)(1, 256, 2, 64) for seed in range(3)], []
    for precision in ("ieee", "tf32"):
        with matmul_precision(precision):
            results.append(ops.attention(*inputs))
    with matmul_precision("ieee"):
        assert_accurate(ops.attention, formulas.attention, inputs)
    assert not torch.equal(*results)
    # TF32 keeps more bits than bfloat16 does.
    plain = formulas.attention(*(x.bfloat16() for x in inputs)).float()
    assert judge(results[1], plain, formulas.attention(*(x.double() for x in inputs))).passed


@pytest.mark.parametrize(
    ("device", "count"), [pytest.param("cpu", 3, marks=pytest.mark.slow), pytest.param("cuda", 65_537, marks=gpu)]
)
def test_more_than_65535_samples_or_heads(device, count, launches):
    make = Maker(torch.bfloat16, device=device)
    cos, sin = make.table(2, 4)
    for x in (make(count, 2, 1, 8), make(1, 2, count, 8)):
        assert_accurate(lambda q: ops.rope(q, None, cos, sin), lambda q: formulas.rotate(q, cos, sin, False), [x])
        assert_same(ops.pixel_shuffle(x.permute(0, 3, 1, 2), 2), torch.pixel_shuffle(x.permute(0, 3, 1, 2), 2))
    assert_accurate(ops.attention, formulas.attention, [make(count, 2, 1, 8) for _ in "qkv"])
    assert_accurate(ops.adaln, formulas.adaln, [make(count, 2, 8), make(count, 8)])


@pytest.mark.parametrize(
    ("device", "tokens"), [pytest.param("cpu", 4, marks=pytest.mark.slow), pytest.param("cuda", 2**19 + 4, marks=gpu)]
)
def test_outputs_beyond_32_bits(device, tokens, launches):
    """Every token is the same, so the input takes no memory and the last output must equal the first."""
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    make = Maker(torch.bfloat16, device=device)
    x, keys = make(1, 4096).expand(tokens, -1), make(1, 16, 32, 128)
    heads, table = x.unflatten(1, (32, 128)), [t.expand(tokens, -1) for t in make.table(1, 64)]
    for op in (
        lambda: ops.adaln(x),
        lambda: ops.rope(heads, None, *table)[0],
        lambda: ops.attention(heads[None], keys, keys)[0],
        lambda: ops.pixel_shuffle_downsample(x, [(tokens // 2, 2)]),
    ):
        assert_same(*op()[[0, -1]])


@gpu
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    "case", select(["grouped_linear", "ring_attention"], ["llada2/gate-up", "llada2/32k"]), ids=lambda case: case.id
)
def test_long_float32_sums_keep_their_allowance(case, seed, launches):
    assert check(case.small.build(Filler(torch.device("cuda"), torch.float32, seed))).passed


@gpu
def test_a_captured_read_of_a_ring_needs_at_for_its_gradient():
    ring, x = ops.RingKV(3, 2, 1, 8, device="cuda"), torch.randn(1, 2, 1, 8, device="cuda", requires_grad=True)
    with pytest.raises(RuntimeError, match="pass ring_attention `at`"):
        capture(lambda: ops.ring_attention(x, x, x, ring), "cuda")
    assert_same(capture(lambda: ops.ring_attention(x, x, x, ring, at=0), "cuda")(), ops.ring_attention(x, x, x, ring))
