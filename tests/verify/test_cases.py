"""The one list of cases, through the kernels with each architecture's tiles, and through the twins."""

import pytest
import torch
import triton

import kinetrope
from kinetrope.runtime.context import targeting
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.cases import CASES
from kinetrope.verify.check import check, verify
from kinetrope.verify.problem import Filler
from tests.kernels.families import EXPECTED, in_8_bits

CPU = torch.device("cpu")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


@each_case
def test_kernels(case):
    checks = verify(case.small, torch.bfloat16, CPU)
    assert all(each.passed for each in checks), checks
    assert len(checks) == 1 + (EXPECTED[case.op].backward and not in_8_bits(case))


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.in_turn("dtype")
def test_twins(case, dtype):
    with kinetrope.backend("torch"):
        found = check(case.small.build(Filler(CPU, dtype)))
    assert found.accuracy.passed
    assert not found.kernels


@pytest.mark.parametrize("arch", ["sm_80", "sm_120", "gfx942"])
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.model in ("navit", "dreamzero")], ids=lambda case: case.id
)
@pytest.mark.in_turn("arch")
def test_other_architectures_tiles(case, arch):
    if case.id.endswith("fp8") and not TARGETS[arch].has_fp8:
        pytest.skip("this card has no FP8")
    if (case.id, arch) == ("quantized_linear:dreamzero/fp8", "sm_120") and triton.__version__.startswith("3.6."):
        pytest.skip("this interpreter has no dot_scaled")
    with kinetrope.backend("triton"), targeting(TARGETS[arch]):
        assert check(case.small.build(Filler(CPU, torch.float16))).passed
