from dataclasses import replace

import pytest
import torch

from kinetrope.bench import measure
from kinetrope.verify import accuracy, check as verify
from kinetrope.verify.accuracy import compare
from kinetrope.verify.cases import select
from kinetrope.verify.problem import Filler
from tests.ops.support import judge

ORACLE = torch.tensor([1.0, -3.0], dtype=torch.float64)
LAST_PLACE = 2**-6  # of 3 in bfloat16


def off_by(error):
    return torch.tensor([1.0 + error, -3.0]).bfloat16()


def test_the_allowance_is_twice_the_plain_error_plus_four_last_places():
    assert judge(off_by(6 * LAST_PLACE), off_by(LAST_PLACE), ORACLE).passed
    assert not judge(off_by(6.5 * LAST_PLACE), off_by(LAST_PLACE), ORACLE).passed


@pytest.mark.parametrize("result", [off_by(torch.nan), off_by(torch.inf), off_by(0)[:1], off_by(0).float()])
def test_nan_a_wrong_shape_and_a_wrong_dtype_never_pass(result):
    assert not judge(result, off_by(0), ORACLE).passed


def test_an_overflowing_formula_earns_no_room_and_exact_means_exact():
    assert not judge(off_by(1), off_by(torch.inf), ORACLE).passed
    assert not judge(off_by(2**-7), off_by(0), ORACLE, exact=True).passed


def test_a_large_row_hides_no_error_of_a_small_one():
    x = [torch.tensor([[1e6, -2e6], [1.0, 2.0]])]

    def op(x):
        return x + torch.tensor([[0.0], [1e-3]])

    assert compare(op, torch.clone, x)[0].passed
    assert not compare(op, torch.clone, x, by_row=True)[0].passed


@pytest.mark.parametrize(
    ("op", "passes"),
    [
        (torch.clone, True),
        (lambda x: x + 0 * x.sum(1, True), True),
        (lambda x: x + 0 * x.sum(), False),
        (torch.nan_to_num, False),
    ],
)
def test_a_nan_must_show_in_its_own_row_and_in_no_other(op, passes):
    assert compare(op, torch.clone, [torch.tensor([[torch.nan, 1.0], [1.0, 2.0]])], by_row=True)[0].passed == passes


def test_a_wrong_gradient_behind_a_right_value_is_caught():
    x = [torch.randn(8)]

    def op(x):
        return x * x.detach()

    assert compare(op, torch.square, x)[0].passed
    assert not compare(op, torch.square, x, backward=True)[0].passed


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("case", select(["rope", "residual_adaln"], ["h3", "dreamzero"]), ids=lambda case: case.id)
def test_an_oracle_in_pieces_gives_the_same_verdict(case, backward, by_row, monkeypatch):
    problem = replace(case.small, tokens=7).build(Filler(torch.device("cpu"), torch.bfloat16))
    lengths = []

    def formula(tokens):
        lengths.append(len(range(7)[tokens]))
        return problem.tokenwise.formula(tokens)

    def judged(op):
        pieces = replace(problem.tokenwise, formula=formula)
        return compare(op, problem.formula, problem.inputs, backward=backward, tokenwise=pieces, by_row=by_row)

    whole = judged(problem.op)
    monkeypatch.setattr(accuracy, "_PIECE_ELEMENTS", problem.inputs[0][:, :3].numel())
    for found, expected in zip(judged(problem.op), whole, strict=True):
        assert (found.error, found.allowed) == pytest.approx((expected.error, expected.allowed))
    assert lengths == [3, 3, 1]
    nan_last = torch.tensor([1.0] * 6 + [torch.nan]).bfloat16()
    spoilt = judged(lambda *inputs: [(y.movedim(1, -1) * nan_last).movedim(-1, 1) for y in problem.op(*inputs)])
    assert not spoilt[0].passed


def test_a_case_that_does_not_fit_is_absent_and_has_not_failed(monkeypatch):
    def too_large(*arguments, **options):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(verify, "compare", too_large)
    case, cpu = select(["rope"], ["llada2"])[0], torch.device("cpu")
    (row,) = verify.verify_case(case, torch.float32, cpu)
    assert (row.passed, row.failed, row.absent) == (False, False, verify.TOO_LARGE)
    result = measure.measure(case, torch.float32, cpu, [])
    assert (result.failure, result.timings, list(result.absent.values())) == (None, {}, [verify.TOO_LARGE])
