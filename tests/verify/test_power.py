"""The suite itself is measured: it must catch every wrong function, and pass every right one."""

import inspect
import re
from contextlib import suppress
from unittest import SkipTest

import pytest
import torch

import kinetrope.testing
from kinetrope.runtime.dispatch import OPS
from kinetrope.verify.cases import CASES, inputs_of, select
from kinetrope.verify.problem import Filler
from tests.ops.support import DTYPES
from tests.verify import right
from tests.verify.mutants import MUTANTS


def first_failure(op, function, dtypes):
    """None if it passes. Some case must have checked it."""
    checked = False
    for number, case in enumerate(kinetrope.testing.cases(op)):
        for dtype in dtypes(number):
            with suppress(SkipTest):
                try:
                    kinetrope.testing.check(function, case, dtype, "cpu")
                except AssertionError as error:
                    return str(error)
                checked = True
    assert checked
    return None


@pytest.mark.parametrize("name", MUTANTS)
def test_a_wrong_function_is_caught_by_its_result(name):
    failure = first_failure(name.partition(":")[0], MUTANTS[name], lambda number: DTYPES)
    assert failure and re.search("its error is|has a NaN|it hides|it returned|overwrites", failure)


@pytest.mark.parametrize(
    ("op", "function"), right.FUNCTIONS, ids=[function.__name__ for _, function in right.FUNCTIONS]
)
@pytest.mark.parametrize("every_dtype", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_right_function_passes(op, function, every_dtype):
    assert first_failure(op, function, lambda number: DTYPES if every_dtype else [DTYPES[number % 3]]) is None


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_each_option_leaves_its_default_in_some_check(op):
    given = set()
    for case in select([op]):
        for name in inputs_of(case):
            given |= case.small.build(Filler(torch.device("cpu"), torch.float32, input=name)).arguments.keys()
    assert set(inspect.signature(OPS[op]).parameters) - given == set()
