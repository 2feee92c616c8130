"""DreamZero's rotary functions keep their meanings."""

import cmath

import pytest
import torch
from torch.testing import assert_close

from kinetrope.ops.compat.dreamzero import causal_rope_action_apply, rope_action_apply, rope_apply, rope_params

VIDEO, ACTIONS, STATES = 5, 4, 2


def turns(*shape):
    return torch.polar(torch.ones(shape).double(), 7 * torch.rand(shape).double())


@pytest.fixture
def tables():
    return turns(VIDEO, 1, 8), turns(12, 8), turns(6, 8)


def rotated(x, rows):
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.stack(rows)[:, None]).flatten(-2)


def calls(tables):
    """Each function with its arguments after x, and the row of each token."""
    video, actions, states = tables
    frames = list(video[:, 0])
    return [
        (rope_apply, (video,), frames),
        (rope_action_apply, (*tables, None), frames),
        (causal_rope_action_apply, (*tables, None, ACTIONS, STATES, 99), frames),
        (rope_action_apply, (*tables, 13, ACTIONS, STATES), [*frames, *actions[:8], *states[:4]]),
        (causal_rope_action_apply, (*tables, 6, ACTIONS, STATES, 2), [*frames, *actions[8:], *states[4:]]),
    ]


def test_rope_params():
    expected = [[cmath.exp(1j * position * 10000 ** (-2 * j / 6)) for j in range(3)] for position in range(2000)]
    assert_close(rope_params(2000, 6), torch.tensor(expected, dtype=torch.complex128), atol=1e-12, rtol=0)
    assert rope_params(3, 0).shape == (3, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_gives_float64_with_no_rounding_to_the_dtype_of_x(tables, dtype, backend):
    for function, arguments, rows in calls(tables):
        x = torch.randn(2, len(rows), 3, 16, dtype=dtype, requires_grad=True)
        found, expected = function(x, *arguments), rotated(x, rows)
        assert found.dtype == torch.float64
        assert_close(found.float(), expected.float())
        weights = torch.randn_like(found)
        assert_close(*(torch.autograd.grad(result, x, weights) for result in (found, expected)))


def test_float64_is_multiplied_in_float64(tables):
    for function, arguments, rows in calls(tables):
        x = torch.randn(1, len(rows), 2, 16, dtype=torch.float64)
        assert_close(function(x, *arguments), rotated(x, rows), atol=1e-14, rtol=0)


def test_a_block_has_32_actions_and_a_state_by_default():
    x, video, table = torch.randn(1, 34, 1, 16), turns(1, 1, 8), rope_params(32, 16)
    assert_close(
        rope_action_apply(x, video, table, table, 33), rotated(x, [video[0, 0], *table, table[0]]), atol=1e-5, rtol=0
    )


def test_they_compile_whole(tables):
    for function, arguments, rows in calls(tables)[3:]:
        x = torch.randn(1, len(rows), 2, 16)
        assert_close(torch.compile(function, fullgraph=True, backend="eager")(x, *arguments), function(x, *arguments))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, t: rope_params(4, 7), "dim must be even, got 7"),
        (lambda x, t: rope_apply(x, t[0]), r"freqs must have shape \[11, 1, 8\]"),
        (lambda x, t: rope_apply(x, t[0].real), "freqs must have dtype torch.complex128"),
        (lambda x, t: causal_rope_action_apply(x, *t, 7, 4, 2, 0), r"one block's 4 \+ 2 tokens, got 7"),
        (lambda x, t: causal_rope_action_apply(x, *t, 6, 4, 2, 3), "freqs_action must have at least 16 rows"),
        (lambda x, t: causal_rope_action_apply(x, *t, 6, 4, 2, -1), "action_state_index must be at least 0"),
        (lambda x, t: rope_action_apply(x, *t, 12, 4, 2), "at least the 12 action and state tokens"),
    ],
)
def test_bad_arguments_are_named(tables, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.randn(1, 11, 2, 16), tables)
