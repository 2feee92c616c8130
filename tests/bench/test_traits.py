"""A misspelt trait would be ignored in silence."""

from dataclasses import fields

import pytest

from kinetrope.bench.cases import CASES
from kinetrope.bench.model_cases import MODEL_CASES

WORKLOADS = {type(case.real) for case in (*CASES, *MODEL_CASES)}


@pytest.mark.parametrize("workload", sorted(WORKLOADS, key=str), ids=lambda workload: workload.__name__)
def test_traits_name_what_exists(workload):
    traits = workload.traits
    assert {*traits.lengths, *traits.may_be_zero} <= {field.name for field in fields(workload)}
    assert set(traits.largest_cases) <= {case.id for case in CASES if issubclass(workload, type(case.real))}
