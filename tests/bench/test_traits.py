"""A misspelt trait would be ignored in silence."""

from dataclasses import fields

import pytest

from kinetrope.bench.cases import CASES
from kinetrope.bench.model_cases import MODEL_CASES
from tests.kernels.expectations import EVERY_KERNEL

WORKLOADS = {type(case.real) for case in (*CASES, *MODEL_CASES)}


@pytest.mark.parametrize("workload", sorted(WORKLOADS, key=str), ids=lambda workload: workload.__name__)
def test_traits_name_what_exists(workload):
    traits = workload.traits
    assert {*traits.lengths, *traits.may_be_zero} <= {field.name for field in fields(workload)}


def test_the_largest_cases_exist():
    assert set(EVERY_KERNEL) <= {case.id for case in CASES}
