import pytest
import torch
from hypothesis import given, strategies as st

from kinetrope import ops
from kinetrope.runtime.context import targeting
from tests import formulas
from tests.ops.support import Maker, assert_accurate, by_name, dtypes, examples, targets

FUNCTIONS = ["silu", "gelu_tanh", "relu"]


@examples(12)
@given(data=st.data(), dtype=dtypes, function=st.sampled_from(FUNCTIONS), target=targets)
def test_any_shape_layout_and_dtype(data, dtype, function, target, backend):
    make = Maker.drawing(data, dtype)
    *batch, _, width = shape = data.draw(st.sampled_from([(2, 5, 24), (7, 1), (1, 3, 1100), (4, 37)]))
    tensors = {"x": make(*shape)}
    if data.draw(st.booleans()):
        tensors |= {
            "up": make(*shape),
            "residual": make(*shape),
            "bias": make(*data.draw(st.sampled_from([(), batch])), width),
        }
    op, formula = (by_name(each.activation, tensors, function=function) for each in (ops, formulas))
    with targeting(target):
        assert_accurate(op, formula, list(tensors.values()))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_huge_values_saturate(function, backend):
    x = torch.tensor([[-3e38, -1e20, -200, 0, 200, 1e20, torch.inf, torch.nan]])
    torch.testing.assert_close(ops.activation(x, function), x.relu(), equal_nan=True)


def test_an_unknown_function_is_named():
    with pytest.raises(ValueError, match="function must be one of 'silu', 'gelu_tanh', 'relu', got 'gelu'"):
        ops.activation(torch.ones(1, 8), "gelu")
