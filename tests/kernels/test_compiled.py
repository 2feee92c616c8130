"""What the kernels compile to, at the models' real shapes."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import triton

from kinetrope.bench.cases import CASES
from kinetrope.bench.inspection import compile_reports, issue_share
from kinetrope.bench.workloads.adaln import AdaLN
from kinetrope.bench.workloads.attention import Dense
from kinetrope.bench.workloads.confidence import Confidence
from kinetrope.bench.workloads.grouped import Grouped
from kinetrope.bench.workloads.ring import RingAttention
from kinetrope.bench.workloads.rope import Rope
from kinetrope.bench.workloads.shuffle import Downsample, ImageShuffle
from kinetrope.kernels.runtime.targets import TARGETS
from tests.kernels.expectations import EVERY_KERNEL, expected_of

BY_ID = {case.id: case for case in CASES}
NO_SPILLS = ("sm_80", "sm_90", "sm_120")


SLOW, THOROUGH = [pytest.mark.slow], [pytest.mark.thorough]
# The others have at least as much shared memory as one of these, and much the same tiles.
TIGHTEST = [pytest.param(arch, marks=SLOW if arch in ("sm_90", "sm_120", "gfx942") else THOROUGH) for arch in TARGETS]
# These take branches that an H100 does not.
GEFORCE_ONLY = {
    ("sm_120", "ring_attention:waypoint/720p-int8"),
    ("sm_120", "ring_attention:waypoint/720p-fp8"),
    ("sm_120", "quantized_linear:waypoint/fp8"),
    ("sm_89", "quantize:waypoint/fp8"),
}


def marks_of(arch, name):
    """`make test` compiles each kernel for an H100. The slow tests add its other cases, a GeForce and AMD."""
    if (arch, name) in GEFORCE_ONLY:
        return []
    if arch == "sm_90":
        return [] if name in EVERY_KERNEL else SLOW
    geforce_8_bits = arch == "sm_120" and expected_of(BY_ID[name].real).eight_bits
    return SLOW if geforce_8_bits or (name in EVERY_KERNEL and arch in ("sm_120", "gfx942")) else THOROUGH


def on_an_h100(names):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks_of("sm_90", name)) for name in names])


# The kernels are tuned for the Triton that torch pins. These are the gates that other releases miss.
MISSED = {
    "3.6": {
        "test_model_cases[sm_90-attention:smolvlm/window]": "it spills 8 bytes",
        "test_model_cases[sm_80-ring_attention:self-forcing/moved-sinks]": "it spills 8 bytes",
        "test_model_cases[sm_89-ring_attention:waypoint/720p-int8]": "it spills 8 bytes",
        "test_model_cases[sm_89-ring_attention:waypoint/720p-fp8]": "it spills 32 bytes",
        "test_model_cases[sm_120-ring_attention:self-forcing/moved-sinks]": "it spills 16 bytes",
        "test_model_cases[sm_120-varlen_attention:qwen2.5-vl/window]": "it spills 8 bytes",
        "test_row_kernels_take_at_most_half_of_the_issue_slots[token_confidence:llada2]": "it takes 91%",
    },
    "3.9": {
        **{
            f"test_model_cases[{arch}-{name}]": "merging the splits loads 64 bits at a time"
            for name, arches in (
                ("ring_attention:llada2/4k", NO_SPILLS),
                ("ring_attention:llada2/32k", NO_SPILLS),
                ("attention:llada2/prompt", ("sm_80", "sm_120")),
            )
            for arch in arches
        },
        "test_model_cases[sm_89-ring_attention:self-forcing/int8]": "it spills 8 bytes",
        "test_model_cases[sm_120-ring_attention:self-forcing/int8]": "it spills 40 bytes",
        "test_a_bounded_softmax_is_short_and_runs_beside_the_products": "a tile takes 376 instructions",
    },
}


@pytest.fixture(autouse=True)
def known_miss(request):
    if reason := MISSED.get(triton.__version__.rpartition(".")[0], {}).get(request.node.name):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


@cache
def reports(workload, arch, dtype=torch.bfloat16, backward=False):
    return compile_reports(workload, dtype, TARGETS[arch], backward)


def assert_128_bit(launched, workload, bits=128):
    expected = expected_of(workload)
    for report in launched:
        # Split attention also passes one float32 for each row.
        scalars = {32} if workload.traits.attention and len(launched) == 2 else set()
        scalars |= {*expected.scalar_bits, *[8] * expected.key_mask}
        if report.kernel in expected.scalar_stores:
            assert set(report.load_bits) == {128}, report
        elif report.kernel not in expected.scalar_kernels:
            assert min(set(report.load_bits) - scalars) == min(set(report.store_bits) - scalars) == bits, report


def assert_8_bits_at_full_rate(name, arch, launched):
    full_rate = {"sm_89": ("IMMA", "QMMA"), "sm_90": ("IGMMA", "QGMMA"), "sm_120": ("IMMA", "QMMA.SF")}
    if arch not in full_rate:
        return
    assert [report.spilled_bytes for report in launched] == [0] * len(launched)
    if "linear" in name:
        assert (launched[0].tensor_core, launched[0].pipelined) == (full_rate[arch][name.endswith("fp8")], True)
    if name.startswith("ring_attention"):
        int8_scores = name.endswith("int8") and arch != "sm_90"
        assert launched[0].tensor_core == ("HMMA+IMMA" if int8_scores else "HGMMA" if arch == "sm_90" else "HMMA")
        assert launched[0].main_loop.instructions < 700  # it doubles if every warp widens the whole tile


@pytest.mark.parametrize(
    ("arch", "name"), [pytest.param(arch, name, marks=marks_of(arch, name)) for arch in TARGETS for name in BY_ID]
)
def test_model_cases(arch, name):
    case = BY_ID[name]
    if name.endswith("fp8") and not TARGETS[arch].has_fp8:
        with pytest.raises(ValueError, match=r"FP8 needs .*sm_89.*INT8"):
            reports(case.real, arch)
        return
    launched, expected = reports(case.real, arch), expected_of(case.real)
    assert 1 <= len(launched) <= expected.most_launches
    assert all(report.shared_bytes <= TARGETS[arch].shared_bytes for report in launched)
    if expected.eight_bits:
        return assert_8_bits_at_full_rate(name, arch, launched)
    if arch in NO_SPILLS:
        assert [report.spilled_bytes for report in launched] == [0] * len(launched)
        # Half of a head of 72 ends inside a vector. Regrouping whole vectors would take 2.5 times the instructions.
        assert_128_bit(launched, case.real, 64 if name == "rope:qwen3-vl" else 128)
    if expected.tensor_cores:
        product = next(report for report in launched if report.kernel not in expected.scalar_kernels)
        assert product.tensor_core is not None
        assert arch != "sm_90" or (product.tensor_core, product.pipelined) == ("HGMMA", True)
    if case.real.traits.attention and arch == "sm_90":
        loop = launched[0].main_loop
        assert (loop.serialised, loop.masked) == (False, expected.key_mask)
        # Products come in steps of 16 channels, so only 72 is padded.
        assert loop.padding == pytest.approx(80 / 72 - 1 if case.real.head_dim == 72 else 0)


CARDS = {name: TARGETS[arch] for name, arch in (("A100", "sm_80"), ("4090", "sm_89"), ("5090", "sm_120"))}
CARDS |= {"H100": TARGETS["sm_90"], "PRO 6000": replace(TARGETS["sm_120"], processors=188)}
ATTENTION = [
    name for name, case in BY_ID.items() if case.real.traits.attention and not expected_of(case.real).eight_bits
]


@pytest.mark.slow
@pytest.mark.in_turn("card")
@pytest.mark.parametrize("name", [name for name in ATTENTION if not name.endswith("decode")])
@pytest.mark.parametrize("card", CARDS)
def test_attention_fills_its_waves(card, name):
    assert compile_reports(BY_ID[name].real, torch.bfloat16, CARDS[card])[0].wave_fill >= 0.9


def test_a_bounded_softmax_is_short_and_runs_beside_the_products():
    loop = reports(BY_ID["ring_attention:waypoint/720p"].real, "sm_90")[0].main_loop
    assert loop.instructions <= 370
    assert loop.overlapped >= 0.9


@on_an_h100(name for name in ATTENTION if BY_ID[name].real.head_dim == 128)
def test_at_head_size_128_the_ordinary_softmax_does_too(name):
    assert reports(BY_ID[name].real, "sm_90")[0].main_loop.overlapped >= 0.9


@pytest.mark.slow
def test_few_queries_are_not_reduced_across_warps_on_a_geforce():
    assert reports(BY_ID["ring_attention:llada2/4k"].real, "sm_120")[0].main_loop.shuffles <= 8


@on_an_h100(BY_ID)
def test_row_kernels_take_at_most_half_of_the_issue_slots(name):
    share = issue_share(BY_ID[name].real, torch.bfloat16, TARGETS["sm_90"])
    assert share is not None or not name.startswith(("rope", "adaln"))
    # An exponential and an argmax for every two bytes cannot be done in half, nor can an exact division.
    assert (share or 0) <= (
        0.8 if name.startswith("token_confidence") or expected_of(BY_ID[name].real).eight_bits else 0.5
    )


def test_the_cases_cover_the_promised_sizes():
    workloads, head_dims = [case.real for case in CASES], {64, 72, 80, 96, 128}
    assert {each.head_dim for each in workloads if isinstance(each, Rope)} == head_dims
    assert {each.head_dim for each in workloads if each.traits.attention} == head_dims
    assert {each.width for each in workloads if isinstance(each, AdaLN) and each.norm} == {1536, 2048, 3072, 5120, 5376}


@pytest.mark.parametrize("name", ["waypoint/720p", "waypoint/720p-global", "waypoint/360p", "llada2/4k"])
@pytest.mark.slow
def test_few_queries_fill_an_h100_in_one_wave(name):
    assert 0.9 * 132 <= reports(BY_ID[f"ring_attention:{name}"].real, "sm_90")[0].programs <= 132


@pytest.mark.parametrize("name", EVERY_KERNEL)
@pytest.mark.parametrize("arch", TIGHTEST)
@pytest.mark.in_turn("arch")
def test_backward_and_float32_fit(arch, name):
    real = BY_ID[name].real
    launched = [
        *reports(real, arch, torch.float32),
        *reports(real, arch, torch.float32, backward=True),
        *reports(real, arch, torch.bfloat16, backward=True),
    ]
    assert max(report.shared_bytes for report in launched) <= TARGETS[arch].shared_bytes


def test_that_list_launches_every_kernel():
    from kinetrope import kernels

    modules = [getattr(kernels, name) for name in kernels.__all__]
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    workloads = [BY_ID[name].real for name in EVERY_KERNEL]
    launched = [
        report
        for each in workloads
        for backward in (False, True)
        for report in reports(each, "sm_90", backward=backward)
    ]
    assert {report.kernel for report in launched} == defined - {"attention_hopper_kernel"}  # which has its own gates


@pytest.mark.parametrize(
    ("workload", "dtype"),
    [
        (Dense(2048, 2048, 16, 16, 128), torch.float16),
        (Dense(2048, 2048, 2, 2, 256, causal_block=1), torch.bfloat16),
        (Dense(2048, 2048, 2, 2, 256), torch.float32),
        (Dense(2048, 2048, 2, 2, 8), torch.bfloat16),
        (RingAttention(64, 1, 1, 192, clock=3, group=4), torch.bfloat16),
        (Rope(64, 37, 1, 10, 3, norm="token", weights=True), torch.float16),
        (AdaLN(64, 16384, weight=True), torch.float32),
        (Confidence(1, 2**24), torch.float32),
        (Confidence(100, 3), torch.float16),
        (Grouped(3, 5000, 7, 1), torch.float16),
        (Downsample(((64, 64),), 16, factor=64), torch.float32),
        (ImageShuffle(1, 1, 64, 64, down=True, factor=64), torch.float32),
        (ImageShuffle(1, 27, 8, 8, down=False, factor=3, channels_last=True), torch.float32),
    ],
    ids=str,
)
@pytest.mark.parametrize("arch", TIGHTEST)
@pytest.mark.in_turn("arch")
def test_extreme_sizes_fit(arch, workload, dtype):
    assert max(report.shared_bytes for report in reports(workload, arch, dtype)) <= TARGETS[arch].shared_bytes
