from functools import partial

import pytest
import torch
from hypothesis import given, strategies as st

from kinetrope import ops
from kinetrope.runtime.context import targeting
from tests.ops import oracles
from tests.ops.support import (
    DTYPES,
    H100,
    Maker,
    assert_accurate,
    assert_same,
    by_name,
    dtypes,
    examples,
    route,
    targets,
    with_a_backward,
)


def check(tensors, cos, sin, backward=False, **options):
    fixed = {"cos": cos, "sin": sin, **options, **({} if "k" in tensors else {"k": None})}
    op, formula = (by_name(function, tensors, **fixed) for function in (ops.rope, oracles.rope))
    assert_accurate(op, formula, list(tensors.values()), backward=backward)


def draw_call(data, lengths, head_dims):
    draw = data.draw
    make = Maker.drawing(data, draw(dtypes))
    tokens = (*draw(st.sampled_from([(), (1,), (2,)])), draw(lengths))
    head_dim, norm = draw(head_dims), draw(st.sampled_from([None, "head", "token"]))
    given_means = norm == "token" and draw(st.booleans())
    tensors = {}
    for name in draw(st.sampled_from(["qk", "q"])):
        heads = draw(st.integers(1, 6))
        tensors[name] = make(*tokens, heads, head_dim)
        if norm and draw(st.booleans()):
            dtype = draw(st.sampled_from([make.dtype, torch.float32]))
            tensors[f"{name}_weight"] = make(head_dim * (heads if norm == "token" else 1), dtype=dtype)
        if given_means:
            tensors[f"{name}_mean_square"] = make.positive(*tokens)
    rows = draw(st.sampled_from([tokens, tokens[-1:], (1,) * (len(tokens) - 1) + tokens[-1:]]))
    pairs = head_dim // 2 - draw(st.integers(0, head_dim // 2))
    table = make.table(*rows, pairs, dtype=draw(st.sampled_from([torch.float32, make.dtype])))
    options = {"norm": norm, "interleaved": draw(st.booleans()), "eps": draw(st.sampled_from([1e-6, 0.25]))}
    return tensors, table, options


@examples(50)
@given(data=st.data(), target=targets)
def test_any_shape_layout_and_dtype(data, target, backend):
    tensors, table, options = draw_call(data, st.integers(0, 19), st.sampled_from([16, 2, 7, 10, 24, 72, 96]))
    with targeting(target):
        check(tensors, *table, **options)


@examples(20)
@given(data=st.data(), target=targets)
@with_a_backward
def test_gradients_of_any_shape_layout_and_dtype(data, target, backend):
    # With only a few numbers in a gradient, the plain formula's error is a matter of luck.
    tensors, table, options = draw_call(data, st.integers(9, 19), st.sampled_from([16, 18, 24, 72]))
    with targeting(target):
        check(tensors, *table, backward=True, **options)


@pytest.mark.parametrize(("interleaved", "expected"), [(False, [-3, 2, 1, 4, 5]), (True, [-2, 1, 3, 4, 5])])
def test_a_quarter_turn_by_hand(interleaved, expected, backend):
    q, cos, sin = torch.arange(1.0, 6).view(1, 1, 5), torch.tensor([[0.0, 1]]), torch.tensor([[1.0, 0]])
    rotated, k = ops.rope(q, None, cos, sin, interleaved=interleaved)
    assert rotated.flatten().tolist() == expected and k is None


@pytest.mark.parametrize("width", [6, 72, 80, 96])
@pytest.mark.parametrize("interleaved", [False, True])
def test_channels_past_the_rotary_width_pass_through(width, interleaved, backend):
    make = Maker(torch.bfloat16, "fused")
    q, table = make(3, 8, 104), make.table(3, width // 2)
    check({"q": q}, *table, interleaved=interleaved)
    q[..., width::5] = torch.inf  # which a rotation by no angle would turn into NaN
    assert_same(ops.rope(q, None, *table, interleaved=interleaved)[0][..., width:], q[..., width:])


@pytest.mark.parametrize("norm", ["head", "token"])
@pytest.mark.parametrize(("heads", "head_dim"), [(3, 6), (5, 72), (3, 96)])
def test_padding_lanes_add_nothing_to_a_mean_square(norm, heads, head_dim, backend):
    make = Maker()
    check({"q": make(3, heads, head_dim) + 10}, *make.table(3, head_dim // 2), norm=norm)


@pytest.mark.parametrize("norm", ["head", "token"])
def test_squares_may_exceed_float16(norm, backend):
    make = Maker(torch.float16)
    check({"q": make(3, 2, 16) * 3000}, *make.table(3, 8), norm=norm)


@pytest.mark.parametrize("norm", ["head", "token"])
def test_an_eps_of_zero_leaves_gradients_finite(norm, backend):
    make = Maker()
    tensors = {"q": make(9, 3, 16), "q_weight": make(16 if norm == "head" else 48)}
    with targeting(H100):
        check(tensors, *make.table(9, 8), backward=True, norm=norm, eps=0.0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ranks_with_a_shared_mean_square_agree_with_one_device(dtype, backend):
    make = Maker(dtype)
    cos, sin = make.table(9, 8)

    def on_two_ranks(q, weight):
        mean_square = q.float().square().mean((-2, -1))
        shards = [
            ops.rope(part, None, cos, sin, norm="token", q_weight=part_weight, q_mean_square=mean_square)[0]
            for part, part_weight in zip(q.chunk(2, -2), weight.chunk(2), strict=True)
        ]
        return torch.cat(shards, -2)

    whole = by_name(oracles.rope, ["q", "q_weight"], k=None, cos=cos, sin=sin, norm="token")
    for backward in (False, True):
        assert_accurate(on_two_ranks, whole, [make(2, 9, 4, 16), make(64)], backward=backward)


@pytest.mark.parametrize(
    "shapes", [[(0, 3, 2, 8)] * 2, [(1, 3, 0, 8), (1, 3, 2, 8)], [(3, 2, 8), (3, 0, 8)], [(3, 2, 0)] * 2]
)
@pytest.mark.parametrize("norm", [None, "head", "token"])
@pytest.mark.parametrize("backend_name", ["torch", "triton"])
def test_any_axis_may_be_empty(shapes, norm, backend_name):
    make = Maker()
    with route(backend_name):
        for backward in (False, True):
            check(
                {"q": make(*shapes[0]), "k": make(*shapes[1])}, *make.table(3, shapes[0][-1] // 2), backward, norm=norm
            )


def test_one_launch_serves_q_and_k(launches):
    make = Maker()
    ops.rope(make(2, 5, 4, 16), make(2, 5, 2, 16), *make.table(5, 8), norm="head", q_weight=make(16))
    assert len(launches) == 1


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("pairs", [3, 12, 20])
def test_equal_rows_give_equal_bits_wherever_they_lie(pairs, interleaved, backend):
    x, angles = torch.randn(1, 15, 1, 2 * pairs).repeat(5, 1, 1, 1), torch.randn(1, 15, pairs)
    cos, sin = angles.cos().repeat(5, 1, 1), angles.sin().repeat(5, 1, 1)
    y, _ = ops.rope(x, None, cos, sin, interleaved=interleaved, norm="head")
    assert (y == y[:1]).all()


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("norm", "heads", "head_dim", "batch"), [(None, 4, 24, 2), ("head", 2, 16, 1), ("token", 6, 16, 2)]
)
def test_a_table_for_each_head(norm, heads, head_dim, batch, interleaved, backend):
    make = Maker()
    q, k = make(2, 5, heads, head_dim), make(2, 5, heads, head_dim)
    cos, sin = (table.transpose(1, 2) for table in make.table(batch, heads, 5, head_dim // 2))

    def head_by_head(*sides):
        over = (-2, -1) if norm == "token" else -1
        sides = [x * (x.square().mean(over, keepdim=True) + 1e-6).rsqrt() if norm else x for x in sides]
        turned = [
            oracles.rope(*(x[:, :, h, None] for x in sides), cos[:, :, h], sin[:, :, h], interleaved=interleaved)
            for h in range(heads)
        ]
        return [torch.cat(side, 2) for side in zip(*turned, strict=True)]

    with targeting(H100):
        for backward in (False, True)[: 1 + (backend != "cpu")]:
            op = partial(ops.rope, cos=cos, sin=sin, interleaved=interleaved, norm=norm)
            assert_accurate(op, head_by_head, [q, k], backward=backward, traced=backend == "triton")
    with pytest.raises(ValueError, match="one for each head"):
        ops.rope(q, k[:, :, :1], cos, sin)
