import pytest
import torch

from kinetrope.bench.accuracy import compare, judge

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


def test_a_wrong_gradient_behind_a_right_value_is_caught():
    x = [torch.randn(8)]

    def op(x):
        return x * x.detach()

    assert compare(op, torch.square, x)[0].passed
    assert not compare(op, torch.square, x, backward=True)[0].passed
