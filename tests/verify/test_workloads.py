"""A misspelt field would be ignored in silence, and a changed one would part a case from its stored results."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from kinetrope.bench.models import MODEL_CASES
from kinetrope.verify.cases import CASES, customise, select

WORKLOADS = {type(case.real) for case in (*CASES, *MODEL_CASES)}


@pytest.mark.parametrize("workload", sorted(WORKLOADS, key=str), ids=lambda workload: workload.__name__)
def test_the_fields_that_it_names_exist(workload):
    assert {*workload.length_fields, *workload.may_be_zero} <= {field.name for field in fields(workload)}


def test_the_published_results_still_name_their_cases():
    stored = json.loads((Path(__file__).parents[2] / "results/cpu/ops-2-threads.json").read_text("utf-8"))["cases"]
    assert {(case["id"], case["sizes"]) for case in stored} <= {(case.id, repr(case.medium)) for case in CASES}


def test_a_case_in_8_bits_cannot_be_set_to_lose_them():
    (case,) = select(["residual_adaln"], ["waypoint/int8"])
    with pytest.raises(ValueError, match="without 8 bits"):
        customise(case, ["norm=none"])
