"""Gates on what the kernels compile to, at the models' real shapes: faults that stop a launch, or cost real time."""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
import triton

import kinetrope
from kinetrope.runtime.context import targeting
from kinetrope.runtime.launch import recording
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.accuracy import outputs_of
from kinetrope.verify.builder import Int8Scores
from kinetrope.verify.cases import CASES
from kinetrope.verify.cases.adaln import AdaLN
from kinetrope.verify.cases.attention import Dense, PaddedBatch
from kinetrope.verify.cases.confidence import Confidence
from kinetrope.verify.cases.experts import Grouped
from kinetrope.verify.cases.ring import RingAttention
from kinetrope.verify.cases.rope import Rope
from kinetrope.verify.cases.shuffle import Downsample, ImageShuffle
from kinetrope.verify.inspection import compile_reports, issue_share
from kinetrope.verify.problem import Filler
from tests.kernels.families import BY_ID, EXPECTED, LARGEST, in_8_bits

META = Filler(torch.device("meta"), torch.bfloat16)
SLOW, THOROUGH = [pytest.mark.slow], [pytest.mark.thorough]
TUNED = ("sm_80", "sm_90", "sm_120")
FULL_RATE = {"sm_89": ("IMMA", "QMMA"), "sm_90": ("IGMMA", "QGMMA"), "sm_120": ("IMMA", "QMMA.SF")}  # INT8 and FP8
# The others have at least as much shared memory as one of these, and much the same tiles.
TIGHTEST = [pytest.param(arch, marks=SLOW if arch in ("sm_90", "sm_120", "gfx942") else THOROUGH) for arch in TARGETS]


def marks_of(arch, case):
    """`make test` compiles each kernel for an H100. The slow tests add its other cases, and a GeForce's branches."""
    if arch == "sm_90":
        return [] if case.id in LARGEST else SLOW
    on_geforce = arch == "sm_120" and (case.id in LARGEST or in_8_bits(case))
    return SLOW if on_geforce or (arch, case.id) == ("sm_89", "quantize:waypoint/fp8") else THOROUGH


@cache
def reports(workload, arch, dtype=torch.bfloat16, backward=False):
    return compile_reports(workload, dtype, TARGETS[arch], backward)


def assert_no_spills(launched):
    """A few bytes outside attention's main loop cost nothing, and come and go with Triton's releases."""
    assert not any(report.main_loop.spills if report.main_loop else report.spilled_bytes for report in launched)


def assert_wide_accesses(case, launched):
    expected, has_mask = EXPECTED[case.op], isinstance(case.real, PaddedBatch)
    # Split attention also passes one float32 for each row.
    scalars = {*expected.scalar_bits, *[32] * (expected.attention and len(launched) == 2), *[8] * has_mask}
    # Half of a head of 72 ends inside a vector. Regrouping whole vectors would take 2.5 times the instructions.
    bits = 64 if case.id == "rope:qwen3-vl" else 128
    for report in launched:
        if report.kernel in expected.scalar_stores:
            assert set(report.load_bits) == {128}, report
        elif report.kernel not in expected.scalar_kernels:
            assert min(set(report.load_bits) - scalars) == min(set(report.store_bits) - scalars) == bits, report


def assert_8_bits_at_full_rate(case, arch, report):
    if "linear" in case.op:
        assert (report.tensor_core, report.pipelined) == (FULL_RATE[arch][case.real.bits == "fp8"], True)
    if case.op == "ring_attention":
        int8_scores = case.real.bits == "int8" and arch != "sm_90"
        assert report.tensor_core == ("HMMA+IMMA" if int8_scores else "HGMMA" if arch == "sm_90" else "HMMA")
        assert report.main_loop.instructions < 700  # it doubles if every warp widens the whole tile


def assert_attention_in_8_bits(launched, arch):
    assert [report.kernel for report in launched[:3]] == [*["attention_pack_kernel"] * 2, "attention_kernel"]
    assert all(report.shared_bytes <= TARGETS[arch].shared_bytes for report in launched)
    if arch in (*TUNED, "sm_89"):
        assert_no_spills(launched)
        assert launched[2].tensor_core == ("HGMMA+IGMMA" if arch == "sm_90" else "HMMA+IMMA")
        assert launched[2].pipelined and not launched[2].main_loop.masked  # even with padding


def assert_a_sound_main_loop(case, loop):
    """On an H100."""
    assert (loop.serialised, loop.masked) == (False, isinstance(case.real, PaddedBatch))
    # Products come in steps of 16 channels, so only 72 is padded.
    assert loop.padding == pytest.approx(80 / 72 - 1 if case.real.head_dim == 72 else 0)
    if case.real.head_dim == 128 or getattr(case.real, "bounded", False):
        assert loop.overlapped >= 0.9  # the softmax runs beside the products


@pytest.mark.parametrize(
    ("arch", "case"),
    [pytest.param(arch, case, marks=marks_of(arch, case)) for arch in TARGETS for case in CASES],
    ids=str,
)
def test_model_cases(arch, case):
    if case.id.endswith("fp8") and not TARGETS[arch].has_fp8:
        with pytest.raises(ValueError, match=r"FP8 needs .*sm_89.*INT8"):
            reports(case.real, arch)
        return
    launched, expected = reports(case.real, arch), EXPECTED[case.op]
    if isinstance(case.real, Int8Scores):
        return assert_attention_in_8_bits(launched, arch)
    assert 1 <= len(launched) <= expected.most_launches
    assert all(report.shared_bytes <= TARGETS[arch].shared_bytes for report in launched)
    if arch in (FULL_RATE if in_8_bits(case) else TUNED):
        assert_no_spills(launched)
    if in_8_bits(case):
        return assert_8_bits_at_full_rate(case, arch, launched[0]) if arch in FULL_RATE else None
    if arch in TUNED:
        assert_wide_accesses(case, launched)
    if expected.tensor_cores:
        product = next(report for report in launched if report.kernel not in expected.scalar_kernels)
        assert product.tensor_core is not None
        assert arch != "sm_90" or (product.tensor_core, product.pipelined) == ("HGMMA", True)
    if expected.attention and arch == "sm_90":
        assert_a_sound_main_loop(case, launched[0].main_loop)
    if expected.attention and arch in (*TUNED, "sm_89") and not case.id.endswith("decode"):
        assert launched[0].wave_fill >= 0.9


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["ring_attention:waypoint/720p", "ring_attention:llada2/4k", "attention:flux"])
def test_attention_fills_the_waves_of_a_card_with_other_processors(name):
    pro_6000 = replace(TARGETS["sm_120"], processors=188)
    assert compile_reports(BY_ID[name].real, torch.bfloat16, pro_6000)[0].wave_fill >= 0.9


@pytest.mark.slow
def test_few_queries_are_not_reduced_across_warps_on_a_geforce():
    assert reports(BY_ID["ring_attention:llada2/4k"].real, "sm_120")[0].main_loop.shuffles <= 8


@pytest.mark.slow
@pytest.mark.skipif(
    not triton.__version__.startswith("3.8."), reason="the kernels are tuned for the Triton that torch pins"
)
def test_memory_and_not_instructions_sets_the_speed_of_row_kernels():
    for case in CASES:
        if (most := EXPECTED[case.op].issue_share) is not None:
            share = issue_share(case.real.build(META), reports(case.real, "sm_90"), TARGETS["sm_90"])
            assert 0 < share <= (0.8 if in_8_bits(case) else most), case  # an exact division cannot be done in half


def test_the_cases_cover_the_promised_sizes():
    workloads, head_dims = [case.real for case in CASES], {64, 72, 80, 96, 128}
    assert {each.head_dim for each in workloads if isinstance(each, Rope)} == head_dims
    assert {each.head_dim for each in workloads if EXPECTED[each.op].attention} == head_dims
    assert {each.width for each in workloads if isinstance(each, AdaLN) and each.norm} == {1536, 2048, 3072, 5120, 5376}


@pytest.mark.parametrize("name", LARGEST)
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


def test_the_largest_cases_launch_every_kernel():
    sources = "".join(file.read_text("utf-8") for file in (Path(kinetrope.__file__).parent / "kernels").rglob("*.py"))
    with kinetrope.backend("triton"), targeting(TARGETS["sm_90"]), recording() as launched:
        for name in LARGEST:
            problem = BY_ID[name].real.build(META)
            problem.op(*problem.inputs)
            if problem.backward_kernel:
                outputs = outputs_of(problem.op(*(x.requires_grad_() for x in problem.inputs)))
                torch.autograd.backward(outputs, outputs)
    defined = set(re.findall(r"^def (\w+_kernel)\(", sources, re.MULTILINE))
    assert {launch.name for launch in launched} == defined - {"attention_hopper_kernel"}  # which has its own gates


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
