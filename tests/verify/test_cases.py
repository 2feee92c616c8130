"""The one list of cases, through the kernels with each architecture's tiles, and through the twins."""

from dataclasses import replace

import pytest
import torch
import triton

import kinetrope
from kinetrope.runtime.context import targeting
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.cases import CASES, deal_inputs, inputs_of
from kinetrope.verify.check import check, verify_case
from kinetrope.verify.problem import Filler
from tests.kernels.families import EXPECTED, in_8_bits
from tests.ops.support import DTYPES

CPU = torch.device("cpu")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)


@each_case
def test_kernels(case):
    checks = verify_case(case, torch.bfloat16, CPU)
    assert all(each.passed for each in checks), checks
    assert len(checks) == 1 + (EXPECTED[case.op].backward and not in_8_bits(case))


def assert_passes(case, dtype, name):
    case = replace(case, inputs=(name,))
    rows = [row for route in ("triton", "cpu") for row in verify_case(case, dtype, CPU, backend=route)]
    assert rows and all(row.passed for row in rows), rows


@pytest.mark.parametrize("op", dict.fromkeys(case.op for case in CASES))
@pytest.mark.slow
def test_kernels_on_the_hard_inputs_that_verify_deals_them(op):
    jobs = [(case, dtype) for case in CASES for dtype in DTYPES if case.op == op]
    hard = [(case, dtype, name) for case, dtype in deal_inputs(jobs) for name in case.inputs[1:]]
    assert sorted(name for *_, name in hard) == sorted(inputs_of(jobs[0][0])[1:])
    for job in hard:
        assert_passes(*job)


@each_case
@pytest.mark.thorough
def test_kernels_on_every_input(case):
    for number, name in enumerate(inputs_of(case), CASES.index(case)):
        assert_passes(case, DTYPES[number % 3], name)


@each_case
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.in_turn("dtype")
def test_twins(case, dtype):
    with kinetrope.backend("torch"):
        found = check(case.small.build(Filler(CPU, dtype)))
    assert found.accuracy.passed
    assert not found.kernels


def test_a_call_that_asks_for_8_bits_gets_no_backward_even_where_auto_takes_16():
    (case,) = (case for case in CASES if case.id == "attention:wan/int8")
    with targeting(TARGETS["sm_100"]):
        assert not case.small.build(Filler(CPU, torch.bfloat16, input="causal")).backward_kernel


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
