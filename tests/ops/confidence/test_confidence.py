"""token_confidence."""

from functools import partial

import pytest
import torch
from hypothesis import given, strategies as st

from kinetrope import ops
from tests import formulas
from tests.ops.support import H100, Maker, assert_accurate, assert_same, dtypes, examples, names_of, route, targets

CHUNK = 4096  # of an H100's tile
routes = pytest.mark.parametrize("name", ["torch", "triton"])


def check(logits, temperature=1.0, traced=False):
    op, formula = (partial(each.token_confidence, temperature=temperature) for each in (ops, formulas))
    assert_accurate(op, formula, [logits], traced=traced)


@routes
@examples(30)
@given(data=st.data(), dtype=dtypes, target=targets, temperature=st.sampled_from([0, 0.3, 1, 7.5]))
def test_any_shape_and_layout(name, data, dtype, target, temperature):
    leading = data.draw(st.lists(st.integers(1, 3), max_size=3))
    width = data.draw(st.sampled_from([1, 2, 7, 100, CHUNK, CHUNK + 1, 2 * CHUNK + 24]))
    logits = Maker.drawing(data, dtype)(*leading, width)
    with route(name, target):
        check(logits, temperature, traced=name == "triton")


@pytest.mark.parametrize(("width", "launches_"), [(CHUNK, 1), (CHUNK + 1, 2)])
def test_only_rows_of_several_chunks_are_merged(width, launches_):
    with route("triton", H100) as launched:
        ops.token_confidence(torch.randn(2, width))
    assert len(names_of(launched)) == len(launched) == launches_


@routes
def test_a_tie_goes_to_the_lowest_token(name):
    ties = [(5, 6), (CHUNK - 1, CHUNK), (CHUNK + 9, 2 * CHUNK + 1), (3 * CHUNK - 2, 3 * CHUNK - 1)]
    logits = torch.full((len(ties), 3 * CHUNK), -200.0, dtype=torch.bfloat16).scatter(1, torch.tensor(ties), 3.0)
    with route(name, H100):
        assert_same(ops.token_confidence(logits), [torch.tensor(ties)[:, 0], torch.full((len(ties),), 0.5)])


@routes
@pytest.mark.parametrize("temperature", [1e-45, 1, 1e37])
def test_tokens_that_are_ruled_out_count_for_nothing(name, temperature):
    logits = torch.full((3 * CHUNK,), -torch.inf)
    logits[CHUNK + 3 : CHUNK + 7] = -60000.0
    with route(name, H100):
        assert_same(
            ops.token_confidence(logits, temperature=temperature), [torch.tensor(CHUNK + 3), torch.tensor(0.25)]
        )


@routes
@pytest.mark.parametrize("width", [10, CHUNK + 10])
def test_a_row_without_a_softmax_gives_nan_and_a_real_token(name, width):
    logits = torch.zeros(5, width)
    logits[0, -2], logits[1, -3], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, torch.nan
    with route(name, H100):
        tokens, probabilities = ops.token_confidence(logits)
    assert tokens.tolist() == [width - 2, width - 3, 0, 0, 0]
    assert probabilities.isnan().tolist() == [True] * 4 + [False]


def test_large_float16_logits_do_not_overflow(backend):
    check(torch.tensor([[65504.0, -65504.0, 65472.0]], dtype=torch.float16), temperature=20)


@pytest.mark.parametrize(
    ("logits", "temperature", "error", "message"),
    [
        ([1.0], 1, TypeError, "logits must be a tensor"),
        (torch.ones(3, dtype=torch.int64), 1, TypeError, "logits must have dtype"),
        (torch.ones(()), 1, ValueError, r"\[...,V\]"),
        (torch.ones(2, 0), 1, ValueError, r"V from 1 .* got \[2, 0\]"),
        (torch.ones(1).expand(2**24 + 1), 1, ValueError, "to 16777216"),
        (torch.ones(3), -0.5, ValueError, "temperature must be at least 0"),
        (torch.ones(3), float("nan"), ValueError, "temperature must be finite"),
        (torch.ones(3), None, TypeError, "temperature must be a number"),
    ],
)
@routes
def test_bad_arguments(name, logits, temperature, error, message):
    with route(name) as launched, pytest.raises(error, match=message):
        ops.token_confidence(logits, temperature=temperature)
    assert not launched
