"""Attention with `quant`, and keys with a large bias."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load, save
from torch.testing import assert_close

import kinetrope
from kinetrope import ops
from kinetrope.ops.attention import formula
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.cases.ring import Int8QuantizedRingAttention, Int8RingAttention
from kinetrope.verify.check import check
from kinetrope.verify.problem import Filler
from tests.ops.support import NEVER_SPLITTING, ROUTES, SPLITTING, Maker, assert_accurate, assert_same, names_of, route

INT8, FP8 = torch.int8, torch.float8_e4m3fn
GPU = pytest.mark.gpu
# A route, a target and a device.
WAYS = [
    pytest.param("triton", TARGETS["sm_89"], "cpu", id="geforce"),
    pytest.param("triton", replace(TARGETS["sm_80"], processors=1), "cpu", id="a100"),
    pytest.param("torch", None, "cpu", id="twin"),
    pytest.param("triton", None, "cuda", id="gpu", marks=GPU),
    pytest.param("hopper", NEVER_SPLITTING, "cuda", id="hopper", marks=GPU),
    pytest.param("hopper", SPLITTING, "cuda", id="hopper-split", marks=GPU),
]
each_way = pytest.mark.parametrize(("name", "target", "device"), WAYS)


@pytest.fixture(autouse=True)
def on_a_card_that_has_it(request):
    if request.node.get_closest_marker("gpu"):
        given, card = request.node.callspec.params, torch.cuda.get_device_capability()
        if given.get("name") == "hopper" and card != (9, 0):
            pytest.skip("needs sm_90")
        if given.get("bits") in (FP8, "fp8") and card < (8, 9):
            pytest.skip("needs FP8")


def error(found, exact):
    return float((found.double() - exact).norm() / exact.norm())


def exactly(*qkv, **options):
    return formula.attention(*(x.double() for x in qkv), **options)


def assert_rounds_as_its_formula(name, target, inputs, **options):
    both = (partial(function, quant="int8", **options) for function in (ops.attention, formula.attention))
    with route(name, target) as launches:
        assert_accurate(*both, inputs, backward=False)
    kernels = {"triton": "attention_kernel", "hopper": "attention_hopper_kernel"}
    assert names_of(launches) - {"attention_merge_kernel"} == (
        {"attention_pack_kernel", kernels[name]} if name in kernels else set()
    )


@each_way
@pytest.mark.parametrize("keys", [1, 128, 129, 530])
def test_grouped_heads_and_keys_at_the_edges_of_a_tile(name, target, device, keys):
    make = Maker(torch.float16, "fused", device)
    assert_rounds_as_its_formula(name, target, [make(2, 9, 2, 128), make(2, keys, 1, 128), make(2, keys, 1, 128)])


@each_way
def test_padding_may_hold_nan_and_hide_every_key(name, target, device):
    make = Maker(torch.bfloat16, device=device)
    q, k, v = make(3, 5, 1, 128), make(3, 300, 1, 128), make(3, 300, 1, 128)
    mask = make(3, 300) > torch.tensor([[0.0], [-9], [9]], device=device)
    k[~mask], v[~mask] = torch.nan, torch.nan
    assert_rounds_as_its_formula(name, target, [q, k, v], key_mask=mask, scale=-0.1)


@pytest.mark.parametrize(("name", "target", "device"), WAYS[:4])
@pytest.mark.parametrize(
    ("head_dim", "queries", "block", "padded"), [(64, 150, 1, False), (72, 9, 4, True), (8, 160, 7, True)]
)
def test_causal_masks_and_other_head_sizes_in_float32(name, target, device, head_dim, queries, block, padded):
    make = Maker(torch.float32, "padded", device)
    inputs = [make(2, length, 1, head_dim) for length in (queries, 150, 150)]
    assert_rounds_as_its_formula(
        name, target, inputs, causal_block=block, key_mask=make(2, 150) > 0 if padded else None
    )


@each_way
def test_the_loss_is_small_whatever_the_bias_of_the_keys_and_the_size_of_the_values(name, target, device):
    make = Maker(torch.float16, device=device)
    q, k, v = make(1, 16, 1, 128), make(1, 300, 1, 128), make(1, 300, 1, 128)
    k[..., :4] += 300
    sizes = torch.logspace(-3, 4, 128, device=device)
    v = (v * sizes).half()
    with route(name, target):
        loss = error(ops.attention(q, k, v, quant="int8") / sizes, exactly(q, k, v) / sizes)
    assert 0.005 < loss < (0.02 if name == "triton" else 0.05)  # the others round weights and values to FP8


@each_way
def test_zeros_and_no_keys_give_no_nan_and_a_nan_stays_in_its_head(name, target, device):
    make = Maker(torch.bfloat16, device=device)
    q, k, v = make(1, 3, 3, 128), make(1, 140, 3, 128), make(1, 140, 3, 128)
    q[:, :, 0], k[:, :, 1], v[:, :, 1], k[:, 7, 2, 5] = 0, 0, 0, torch.nan
    with route(name, target):
        out, blind = (ops.attention(q, k[:, :keys], v[:, :keys], quant="int8") for keys in (140, 0))
    assert error(out[:, :, 0], v[:, None, :, 0].double().mean(2).expand(-1, 3, -1)) < 0.05
    assert not out[:, :, 1].any() and out[:, :, 2].isnan().all() and not blind.any()


@pytest.mark.parametrize(("name", "target", "device"), [WAYS[0], ("unreadable", None, "cpu"), *WAYS[2:]])
@pytest.mark.parametrize(
    ("bits", "sizes"),
    [
        (None, {"clock": 0}),
        (None, {"clock": 14, "streams": 2, "extra": 3}),
        ("int8", {"clock": 23, "dilation": 2}),
        ("fp8", {"clock": 9}),
    ],
    ids=str,
)
def test_over_a_ring_of_any_storage(name, target, device, bits, sizes):
    kind = Int8RingAttention if bits is None else partial(Int8QuantizedRingAttention, bits=bits)
    with route(name, target):
        found = check(
            replace(kind(8, 37, 1, 128, 0, sink=1), **sizes).build(Filler(torch.device(device), torch.float16))
        )
    assert found.accuracy.passed and ("attention_pack_kernel" in found.kernels) == (name in ("triton", "hopper"))
    assert 0.005 < found.loss < 0.06


@pytest.mark.parametrize("name", ["triton", "torch", "unreadable"])
def test_causal_rows_of_chosen_streams_in_float32(name):
    make, ring = Maker(), ops.RingKV(5, 50, 1, 32, streams=3)
    past, (q, k, v) = make(2, 1, 350, 1, 32), make(3, 2, 50, 1, 32)
    ring.append(*past, stream_ids=torch.tensor([2]))
    with route(name):
        found = ops.ring_attention(q, k, v, ring, stream_ids=torch.tensor([2, -1]), causal_block=1, quant="int8")
    dense = partial(ops.attention, causal_block=1, quant="int8")
    with route("torch"):
        seen = (torch.cat([old[:, 150:], new[:1]], 1) for old, new in zip(past, (k, v), strict=True))
        expected = torch.cat([dense(q[:1], *seen), dense(q[1:], k[1:], v[1:])])
    assert error(found, expected.double()) < 1e-3  # which is float16's part, where INT8's is ten times that


@pytest.mark.parametrize("options", [{"softcap": 5.0}, {"return_lse": True}, {"causal_block": 1, "window": 3}], ids=str)
def test_a_call_that_no_8_bit_kernel_serves_runs_without(options):
    qkv = Maker()(3, 1, 9, 1, 32)
    assert_same(ops.attention(*qkv, quant="int8", **options), ops.attention(*qkv, **options))


def test_nor_does_the_general_kernel_serve_where_cudnn_is_faster():
    qkv = Maker(torch.bfloat16)(3, 1, 9, 1, 64)
    for arch, is_served in (("sm_90", False), ("sm_100", False), ("sm_80", True), ("sm_120", True)):
        with route("auto", TARGETS[arch]):
            assert ops.attention(*qkv, quant="int8").equal(ops.attention(*qkv)) != is_served
            assert ops.quant_applies(qkv[0]) == is_served


def test_it_is_asked_for_by_name_and_is_for_inference():
    q, k, v = Maker()(3, 1, 4, 1, 32)
    with pytest.raises(ValueError, match=r"quant must be .*int8.*fp8"):
        ops.attention(q, k, v, quant="fp8")
    with pytest.raises(RuntimeError, match="inference only"):
        ops.attention(q.requires_grad_(), k, v, quant="int8")
    with kinetrope.backend("sdpa"), pytest.raises(ValueError, match="no products in 8 bits"):
        ops.attention(k, k, v, quant="int8")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["triton", "auto"])
def test_it_compiles_whole(name):
    (q, k, v), ring = Maker()(3, 1, 6, 1, 32), ops.RingKV(3, 6, 1, 32, storage=INT8)
    ring.append(k, v)

    def both(q, k, v):
        return ops.attention(q, k, v, key_mask=q[..., 0, 0] > 0, quant="int8"), ops.ring_attention(
            q, k, v, ring, quant="int8"
        )

    with kinetrope.backend(name):
        assert_close(torch.compile(both, backend="aot_eager", fullgraph=True)(q, k, v), both(q, k, v))


@pytest.mark.slow
def test_one_graph_serves_every_length_on_a_cpu():
    graphs = []
    compiled = torch.compile(
        partial(ops.attention, quant="int8"),
        backend=lambda graph, _: graphs.append(graph) or graph,
        dynamic=True,
        fullgraph=True,
    )
    for length in (11, 12, 13):
        compiled(*(Maker()(1, length, 2, 32) for _ in range(3)))
    assert len(graphs) == 1


def biased(make, batch, tokens):
    """With 300 added to four of 128 channels, as in Qwen2.5's first layer, and other ones for each sample."""
    k = make(batch, tokens, 2, 128)
    for sample in range(batch):
        k[sample, :, :, 4 * sample : 4 * sample + 4] += 300
    return k


@pytest.mark.parametrize("bits", [INT8, FP8], ids=str)
@pytest.mark.parametrize(
    ("name", "target", "device"),
    [WAYS[0], ("triton", SPLITTING, "cpu"), ("unreadable", None, "cpu"), ("cpu", None, "cpu"), WAYS[3]],
)
@pytest.mark.parametrize("first_tokens", [1, 40])
def test_a_bias_of_the_keys_costs_an_8_bit_ring_nothing(bits, name, target, device, first_tokens):
    make = Maker(torch.bfloat16, device=device)
    q, k, v = make(2, 2, 2, 128), biased(make, 2, 62), make(2, 62, 2, 128)
    exact, exact_lse = exactly(q, k, v, return_lse=True)
    ring, ids = ops.RingKV(64, 1, 2, 128, streams=3, storage=bits, dtype=q.dtype, device=device), make.integers([2, 0])
    with route(name, target):
        for part in (slice(first_tokens), slice(first_tokens, 60)):
            ring.append(k[:, part], v[:, part], stream_ids=ids)
        attend = partial(ops.ring_attention, q, k[:, 60:], v[:, 60:], ring, stream_ids=ids)
        (out, lse), in_8_bits = attend(return_lse=True), attend(quant="int8")
    assert error(out, exact) < (0.025 if bits is INT8 else 0.06) and error(in_8_bits, exact) < 0.08
    assert (lse - exact_lse).abs().max() < 0.1


def test_a_bound_on_the_scores_holds_with_the_bias_too():
    make, ring = Maker(), ops.RingKV(9, 4, 2, 128, storage=INT8)
    q, k, v = make(1, 4, 2, 128) / 50, biased(make, 1, 20), make(1, 20, 2, 128)
    with route("triton", SPLITTING):
        ring.append(k[:, :16], v[:, :16])
        assert error(ops.ring_attention(q, k[:, 16:], v[:, 16:], ring, score_bound=8.0), exactly(q, k, v)) < 0.01


@pytest.mark.parametrize("name", ROUTES)
def test_offsets_last_until_a_stream_is_empty_and_go_with_its_state(name):
    make, new = Maker(), partial(ops.RingKV, 4, 2, 2, 128, sink=1, streams=2)
    plain, ring, k = new(), new(storage=INT8), biased(make, 2, 6)
    with route(name):
        for each in (plain, ring):
            each.append(k, k)
            each.write_sinks(k[:, 4:] + 1, k[:, 4:])
            each.reset([1])
            each.append(-k[:1], k[:1], stream_ids=torch.tensor([1]))
    restored, converted = new(storage=INT8), new(storage=INT8)
    restored.load_state(load(save(ring.state())))
    converted.load_state(plain.state())
    for stream in range(2):
        assert_same(restored.read(stream), ring.read(stream))
        for each in (ring, converted):
            assert_close(each.read(stream)[0], plain.read(stream)[0], atol=0.03, rtol=0)

    unbiased = new(storage=INT8)
    with route(name):
        # One stray key is no bias, and one of a few deviations is not worth the risk that RoPE turns it round.
        unbiased.append(make(2, 6, 2, 128).index_fill(1, torch.tensor([5]), 1e4) + 6 * (torch.arange(128) < 4), k)
    assert "key_offsets" not in unbiased.state()  # so it is a state as earlier releases wrote it
    ring.load_state(unbiased.state())
    assert_same(ring.read(0), unbiased.read(0))
