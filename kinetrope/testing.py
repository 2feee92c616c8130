"""`kinetrope verify --with`, for your own test suite.

@pytest.mark.parametrize("case", kinetrope.testing.cases("adaln"), ids=str)
def test_my_norm(case):
    kinetrope.testing.check(my_norm, case)
"""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import SkipTest

import torch

from kinetrope._checks import check_choice, check_type, choose_device
from kinetrope.verify.cases import CASES, inputs_of, select
from kinetrope.verify.check import verify_case
from kinetrope.verify.problem import Case, UserFunction
from kinetrope.verify.recording import load_cases

__all__ = ["cases", "check"]


def cases(op: str, file: str | os.PathLike[str] | None = None) -> list[Case]:
    """An op's cases: ours, or those in a file that `kinetrope.record` saved."""
    check_type("op", op, str, "be an op's name, such as 'adaln'")
    return select([op], among=CASES if file is None else load_cases(file))


def check(
    function: Callable[..., Any], case: Case, dtype: torch.dtype | None = None, device: str | torch.device | None = None
) -> None:
    """Hold `function`, which takes the op's arguments, to our rule against float64, with any gradients that it has.

    It gets the case's usual input, and then each hard one.

    Args:
        dtype: by default a recorded case's own, or else each of float32, float16 and bfloat16.
        device: by default a GPU if there is one. On a CPU, Triton kernels are interpreted and every access is checked.

    Raises:
        AssertionError: it is wrong, changes an input, does not repeat its result, or raises.
        unittest.SkipTest: it raises `NotImplementedError` for this case, or lacks one of its arguments. pytest skips.
    """
    __tracebackhide__ = True
    every = (torch.float32, torch.float16, torch.bfloat16)
    check_type("function", function, Callable, "be a function")
    check_type("case", case, Case, "come from kinetrope.testing.cases")
    check_choice("dtype", dtype, (None, *every))
    name = f"{getattr(function, '__module__', 'MODULE')}:{getattr(function, '__name__', 'FUNCTION')}"
    case = replace(case, user=UserFunction(name, function), inputs=inputs_of(case))
    where = choose_device(None if device is None else str(device))
    rows, chosen = [], dtype or case.dtype
    for each in [chosen] if chosen else every:
        rows += verify_case(case, each, where)
        if row := next((row for row in rows if row.failed), None):
            raise AssertionError(f"{name} fails {row.id}, {row.dtype}, {row.why}")
    if not any(row.passed for row in rows):
        raise SkipTest(f"{name} {rows[0].absent}")
