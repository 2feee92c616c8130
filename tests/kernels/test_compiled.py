"""What the kernels compile to, at the models' real shapes."""

from functools import cache

import pytest
import torch

from kinetrope.bench.cases import CASES
from kinetrope.bench.inspection import compile_reports
from kinetrope.bench.workloads.adaln import AdaLN
from kinetrope.bench.workloads.attention import Dense
from kinetrope.bench.workloads.confidence import Confidence
from kinetrope.bench.workloads.grouped import Grouped
from kinetrope.bench.workloads.ring import RingAttention
from kinetrope.bench.workloads.rope import Rope
from kinetrope.bench.workloads.shuffle import Downsample, ImageShuffle
from kinetrope.kernels.runtime.targets import TARGETS

BY_ID = {case.id: case for case in CASES}
NO_SPILLS = ("sm_80", "sm_90", "sm_120")
EVERY_KERNEL = list(dict.fromkeys(name for case in CASES for name in case.real.traits.largest_cases))


def on(arch):
    return pytest.param(arch, marks=[] if arch == "sm_90" else pytest.mark.slow)


@cache
def reports(workload, arch, dtype=torch.bfloat16, backward=False):
    return compile_reports(workload, dtype, TARGETS[arch], backward)


def assert_128_bit(launched, traits):
    for report in launched:
        # Split attention also passes one float32 for each row.
        scalars = {32} if traits.attention and len(launched) == 2 else set()
        scalars |= {8} if traits.key_mask else set()
        if report.kernel in traits.scalar_stores:
            assert set(report.load_bits) == {128}, report
        elif report.kernel not in traits.scalar_kernels:
            assert set(report.load_bits) - scalars == set(report.store_bits) - scalars == {128}, report


@pytest.mark.parametrize("name", BY_ID)
@pytest.mark.parametrize("arch", [on(arch) for arch in TARGETS])
def test_model_cases(arch, name):
    case = BY_ID[name]
    launched, traits = reports(case.real, arch), case.real.traits
    assert 1 <= len(launched) <= traits.most_launches
    assert all(report.shared_bytes <= TARGETS[arch].shared_bytes for report in launched)
    if arch in NO_SPILLS:
        assert [report.spilled_bytes for report in launched] == [0] * len(launched)
        assert_128_bit(launched, traits)
    if traits.tensor_cores:
        assert launched[0].tensor_core is not None
        assert arch != "sm_90" or (launched[0].tensor_core, launched[0].pipelined) == ("HGMMA", True)
    if traits.attention and arch == "sm_90":
        loop = launched[0].main_loop
        assert (loop.serialised, loop.masked) == (False, traits.key_mask)
        # Products come in steps of 16 channels, so only 72 is padded.
        assert loop.padding == pytest.approx(80 / 72 - 1 if case.real.head_dim == 72 else 0)


def test_the_cases_cover_the_promised_sizes():
    workloads, head_dims = [case.real for case in CASES], {64, 72, 80, 96, 128}
    assert {each.head_dim for each in workloads if isinstance(each, Rope)} == head_dims
    assert {each.head_dim for each in workloads if each.traits.attention} == head_dims
    assert {each.width for each in workloads if isinstance(each, AdaLN) and each.norm} == {1536, 2048, 3072, 5120, 5376}


@pytest.mark.parametrize("name", ["waypoint/720p", "waypoint/720p-global", "waypoint/360p", "llada2/4k"])
def test_few_queries_fill_an_h100_in_one_wave(name):
    assert 0.9 * 132 <= reports(BY_ID[f"ring_attention:{name}"].real, "sm_90")[0].programs <= 132


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_KERNEL)
@pytest.mark.parametrize("arch", TARGETS)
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
    assert {report.kernel for report in launched} == defined


@pytest.mark.slow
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
@pytest.mark.parametrize("arch", TARGETS)
def test_extreme_sizes_fit(arch, workload, dtype):
    assert max(report.shared_bytes for report in reports(workload, arch, dtype)) <= TARGETS[arch].shared_bytes
