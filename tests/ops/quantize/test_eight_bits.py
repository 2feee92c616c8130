"""Quantising, the products in 8 bits, and the ring's storage."""

import copy
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

import kinetrope
from kinetrope import ops
from kinetrope.runtime.offline.tracer import tracing
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.accuracy import nearest_source
from kinetrope.verify.cases.experts import QuantizedGrouped
from kinetrope.verify.cases.ring import QuantizedRingAttention
from kinetrope.verify.check import check
from kinetrope.verify.problem import Filler
from tests import formulas
from tests.ops.support import ROUTES, Maker, assert_accurate, assert_same, names_of, route

INT8, FP8 = torch.int8, torch.float8_e4m3fn
each_kind = pytest.mark.parametrize("bits", [INT8, FP8], ids=["int8", "fp8"])


@each_kind
@pytest.mark.parametrize("arch", ["sm_89", "sm_90"])
@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 3, 100), (2, 1, 2, 1000), (0, 8)], ids=str)
def test_the_kernel_gives_the_very_bits_of_plain_pytorch(bits, arch, shape):
    x = Maker(torch.bfloat16, "fused")(*shape) * 3
    with route("triton", TARGETS[arch]) as launches, tracing():
        found = ops.quantize(x, bits)
    assert names_of(launches) == ({"quantize_kernel"} if x.numel() else set())
    assert_same(found, formulas.quantize(x, bits))


@each_kind
def test_so_does_the_cpu_kernel_for_every_16_bit_number(bits):
    """Beside the largest value, so that the scale is 1 and every tie is met, and then in rows of their own."""
    every = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    largest = 127 if bits is INT8 else 448
    rows = [torch.cat([every[every.abs() <= largest], every.new_tensor([largest])])[None]]
    rows += [every[every.isfinite()].view(-1, 31), Maker(torch.bfloat16, "fused")(2, 3, 100), Maker()(5, 1000) * 1e-20]
    for x in rows:
        with route("cpu") as launches:
            found = ops.quantize(x, bits)
        assert names_of(launches) == {"quantize_rows"}
        assert_same(found, formulas.quantize(x, bits))


@each_kind
def test_the_cpus_product_widens_every_byte(bits):
    values = torch.arange(-128, 128, dtype=INT8).view(bits).view(1, 256, 1)
    with route("cpu") as launches:
        found = ops.grouped_linear(torch.ones(1, 1), ops.Quantized(values, torch.ones(1, 256, 1)), torch.tensor([1]))
    assert names_of(launches) == {"grouped_outputs"}
    assert_close(found, values.float().view(1, 256), rtol=0, atol=0, equal_nan=True)


def test_values_round_to_nearest_even_under_the_largest(backend):
    values, scales = ops.quantize(torch.tensor([[254.0, 1.0, 3.0, -5.0, -2.9]]), INT8)
    assert (values.tolist(), scales.tolist()) == ([[127, 0, 2, -2, -1]], [[2.0]])


@each_kind
def test_zeros_stay_zeros_and_a_nan_spoils_only_its_row(bits, backend):
    x = torch.tensor([[0.0, 0.0], [1.0, torch.nan], [torch.inf, 1.0], [2.0, -2.0]])
    found = ops.quantize(x, bits).dequantize()
    assert_close(found[[0, 3]], x[[0, 3]])
    assert not found[1:3].isfinite().any()


@each_kind
def test_quantising_costs_a_norm_or_an_activation_no_launch(bits, launches):
    x, weight = Maker()(2, 3, 40), ops.Quantized(*formulas.quantize(torch.randn(40, 40), bits))
    _, y = ops.residual_adaln(x, x, quantize=bits)
    ops.quantized_linear(ops.activation(ops.quantized_linear(y, weight), "silu", quantize=bits), weight)
    assert [launch.name.removesuffix("_kernel") for launch in launches] == [
        *("adaln", "quantized_linear", "activation", "quantized_linear")
    ]


def test_a_value_that_is_one_step_off_is_caught():
    exact = torch.tensor([[127.0, 2.4, 2.5]]).double()
    rows = ops.Quantized(torch.tensor([[127, 3, 3]], dtype=INT8), torch.ones(1, 1))
    assert (nearest_source(rows, exact) - exact).tolist() == [[0, pytest.approx(0.1), 0]]


@each_kind
@pytest.mark.parametrize("name", ROUTES)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (2, 1, 2), (7, 33, 5), (130, 260, 140)])
def test_products_of_any_size(bits, name, rows, inputs, outputs):
    make = Maker(torch.bfloat16)
    x, weight = (formulas.quantize(make(*shape), bits) for shape in ((1, rows, inputs), (outputs, inputs)))

    def formula(bias):
        return formulas.quantized_linear(x.dequantize(bias.dtype), weight.dequantize(bias.dtype), bias)

    with route(name, TARGETS["sm_90"]):
        assert_accurate(partial(ops.quantized_linear, x, weight), formula, [make(outputs)], traced=name == "triton")


def test_a_sum_too_long_for_int32_is_right(launches):
    x = ops.Quantized(torch.full((1, 140_000), 127, dtype=INT8), torch.ones(1, 1))
    assert ops.quantized_linear(x, x).item() == pytest.approx(127**2 * 140_000, rel=1e-6)


@pytest.mark.parametrize("bits", ["int8", "fp8"])
@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("name", ROUTES)
def test_grouped_products(bits, weights_only, name):
    with route(name, TARGETS["sm_90"]):
        found = check(
            QuantizedGrouped(9, 4, 40, 24, bits, weights_only).build(Filler(torch.device("cpu"), torch.bfloat16))
        )
    assert found.accuracy.passed and bool(found.kernels) == (name in ("triton", "cpu"))


@pytest.mark.parametrize("bits", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("name", "arch"), [("triton", "sm_90"), ("triton", "sm_120"), ("unreadable", "sm_120"), ("cpu", "sm_90")]
)
@pytest.mark.parametrize(
    "sizes",
    [
        {"clock": 0},
        {"clock": 11, "sink": 1, "dilation": 2, "streams": 2, "extra": 3},
        {"clock": 9, "head_dim": 128},
        {"clock": 9, "head_dim": 24},
    ],
    ids=str,
)
def test_attention_reads_an_8_bit_past(bits, name, arch, sizes):
    workload = replace(QuantizedRingAttention(6, 15, 1, 32, 0, group=2, bits=bits), **sizes)
    with route(name, TARGETS[arch] if name != "cpu" else None):
        found = check(workload.build(Filler(torch.device("cpu"), torch.bfloat16)))
    assert found.accuracy.passed and bool(found.kernels) == (name == "triton")
    assert found.loss < (0.02 if bits == "int8" else 0.06)


@each_kind
@pytest.mark.parametrize("head_dim", [64, 128])
def test_a_ring_takes_at_most_55_percent(bits, head_dim):
    plain, small = (ops.RingKV(4, 8, 2, head_dim, storage=storage, dtype=torch.bfloat16) for storage in (None, bits))
    assert small.nbytes <= 0.55 * plain.nbytes


@each_kind
def test_states_hold_the_8_bits_and_plain_ones_still_load(bits, backend):
    make, new = Maker(torch.bfloat16), partial(ops.RingKV, 4, 2, 2, 16, sink=1, dtype=torch.bfloat16)
    plain, ring, restored, converted = new(), new(storage=bits), new(storage=bits), new(storage=bits)
    k, v = make(1, 12, 2, 16), make(1, 12, 2, 16)
    for each in (plain, ring):
        each.append(k, v)
    restored.load_state(load(save(ring.state())))
    converted.load_state(plain.state())
    assert ring.state()["keys"].dtype is bits
    assert_same(ring.read(0)[0], formulas.quantize(plain.read(0)[0], bits).dequantize(torch.bfloat16))
    for other in (restored, converted, copy.deepcopy(ring), pickle.loads(pickle.dumps(ring))):
        assert_same(other.read(0), ring.read(0))
    with pytest.raises(ValueError, match="storage of 8 bits"):
        plain.load_state(ring.state())


def test_a_gradient_raises():
    x, weight = torch.randn(1, 2, 1, 16, requires_grad=True), ops.quantize(torch.randn(3, 16), INT8)
    for call in (
        lambda: ops.quantize(x, INT8),
        lambda: ops.adaln(x[0], quantize=INT8),
        lambda: ops.activation(x[0], "silu", quantize=FP8),
        lambda: ops.quantized_linear(weight, weight, x[0, 0, 0, :3]),
        lambda: ops.ring_attention(x, x, x, ops.RingKV(2, 2, 1, 16, storage=INT8)),
    ):
        with pytest.raises(RuntimeError, match="inference only"):
            call()


def test_an_older_card_is_told_to_use_int8():
    with route("triton", TARGETS["sm_80"]):
        for call in (lambda: ops.quantize(torch.empty(0, 8), FP8), lambda: ops.RingKV(2, 2, 1, 16, storage=FP8)):
            with pytest.raises(ValueError, match=r"sm_89.*INT8"):
                call()


def test_mixed_kinds_are_refused():
    with pytest.raises(TypeError, match="weight"):
        ops.quantized_linear(ops.quantize(torch.ones(1, 8), INT8), ops.quantize(torch.ones(1, 8), FP8))
    with pytest.raises(TypeError, match="Quantized"):
        ops.quantized_linear(torch.ones(1, 8), ops.quantize(torch.ones(1, 8), FP8))


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("name", ["triton", "auto"])
@torch.no_grad()
def test_a_layer_compiles_whole(bits, name):
    weight, x = ops.quantize(torch.randn(48, 16), bits), torch.randn(1, 2, 16)

    def layer(x, ring):
        q, k, v = ops.quantized_linear(ops.adaln(x, quantize=bits), weight)[:, :, None].chunk(3, -1)
        ring.append(k, v)
        return ops.quantize(ops.ring_attention(q, k, v, ring), bits).dequantize()

    with kinetrope.backend(name):
        compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
        found, expected = (run(x, ops.RingKV(3, 2, 1, 16, storage=bits)) for run in (compiled, layer))
    assert_close(found, expected)


def test_a_ring_in_8_bits_stores_a_dual_tensor_as_a_constant():
    ring, k = ops.RingKV(6, 4, 2, 32, storage=torch.int8), torch.randn(1, 4, 2, 32)
    with torch.autograd.forward_ad.dual_level():
        ring.append(torch.autograd.forward_ad.make_dual(k, k), k)
    assert ring.clock.tolist() == [1]
