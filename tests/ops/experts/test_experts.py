"""Routing, the experts' MLPs and their weighted sum."""

from functools import partial

import pytest
import torch
from hypothesis import given, strategies as st

from kinetrope import ops
from tests import formulas
from tests.ops import oracles
from tests.ops.support import ROUTES, Maker, assert_accurate, dtypes, examples, route, targets

routes = pytest.mark.parametrize("name", ["torch", "unreadable", "triton"])
routers = pytest.mark.parametrize("name", ROUTES)


@routers
@examples(15)
@given(data=st.data(), dtype=dtypes, target=targets, tokens=st.sampled_from([3, 1, 17]), normalise=st.booleans())
def test_routing_takes_the_best_of_the_best_groups(name, data, dtype, target, tokens, normalise):
    experts, groups, kept, count = data.draw(
        st.sampled_from([(12, 3, 2, 5), (7, 1, 1, 7), (40, 8, 1, 1), (1, 1, 1, 1)])
    )
    make = Maker.drawing(data, dtype)
    options = {"count": count, "groups": groups, "kept_groups": kept, "normalise": normalise, "scale": 2.5}
    options["bias"] = Maker()(experts) if data.draw(st.booleans()) else None
    op, formula = (partial(each.route_experts, **options) for each in (ops, formulas))
    with route(name, target):
        assert_accurate(op, formula, [make(tokens, 37), Maker(dtype)(experts, 37) / 8], traced=name == "triton")


@routers
def test_ties_go_to_the_lower_expert_and_nan_still_chooses_enough(name):
    x = torch.tensor([[0.0], [torch.nan]])
    with route(name):
        chosen, shares = ops.route_experts(x, torch.ones(8, 1), 3, groups=4, kept_groups=2)
    assert chosen.tolist() == [[0, 1, 2]] * 2
    torch.testing.assert_close(shares, torch.tensor([[1 / 3] * 3, [torch.nan] * 3]), equal_nan=True)


@examples(60)
@given(data=st.data(), groups=st.integers(1, 4), size=st.integers(2, 5))
def test_the_cpu_kernel_breaks_any_ties_as_the_twin_does(data, groups, size):
    kept = data.draw(st.integers(1, groups))
    biases = st.lists(st.sampled_from([0.0, 1.0, 2.0, -3.0]), min_size=groups * size, max_size=groups * size)
    options = {"bias": torch.tensor(data.draw(biases)), "groups": groups, "kept_groups": kept}
    arguments, found = (torch.zeros(2, 1), torch.ones(groups * size, 1), data.draw(st.integers(1, kept * size))), []
    for name in ("cpu", "torch"):
        with route(name) as launches:
            found.append(ops.route_experts(*arguments, **options)[0].tolist())
        assert bool(launches) == (name == "cpu")
    assert found[0] == found[1]


@routes
@examples(15)
@given(data=st.data(), dtype=dtypes, target=targets, index=st.sampled_from([torch.int32, torch.int64]))
def test_each_pair_gets_its_experts_mlp_and_a_bad_id_zeros(name, data, dtype, target, index):
    tokens, count, experts, width, hidden = (
        data.draw(st.sampled_from(sizes)) for sizes in ([5, 1, 40], [2, 1], [3, 1], [24, 7, 136], [16, 1, 72])
    )
    make = Maker.drawing(data, dtype)
    chosen = make.place(Maker().index(experts + 2, tokens, count, dtype=index) - 1)
    inputs = [make(tokens, width), make(experts, 2 * hidden, width), make(experts, width, hidden)]
    op, formula = (lambda x, *weights, f=f: f(x, chosen, *weights) for f in (ops.expert_mlp, oracles.expert_mlp))
    with route(name, target):
        assert_accurate(op, formula, inputs, traced=name == "triton")


def test_only_the_chosen_experts_are_read(launches):
    x, gate_up, down = torch.randn(2, 32), torch.randn(6, 32, 32), torch.randn(6, 32, 16)
    gate_up[[0, 2, 3, 5]], down[[0, 2, 3, 5]] = torch.nan, torch.nan
    assert ops.expert_mlp(x, torch.tensor([[4, 1], [1, 1]]), gate_up, down).isfinite().all()
    assert [launch.name for launch in launches] == ["sort_pairs_kernel", *["grouped_linear_kernel"] * 2]


@routes
@examples(10)
@given(data=st.data(), dtype=dtypes, target=targets, shape=st.sampled_from([(3, 8, 40), (1, 1, 1), (2, 9, 1100)]))
def test_weighted_sums(name, data, dtype, target, shape):
    make = Maker.drawing(data, dtype)
    base = make(shape[0], shape[2]) if data.draw(st.booleans()) else None
    op, formula = (partial(each.weighted_sum, base=base) for each in (ops, formulas))
    with route(name, target):
        assert_accurate(op, formula, [make(*shape), make(*shape[:2], dtype=torch.float32)], traced=name == "triton")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.route_experts(torch.ones(1, 4), torch.ones(8, 4), 5, groups=4, kept_groups=2), "count must"),
        (lambda: ops.route_experts(torch.ones(1, 4), torch.ones(8, 4), 1, groups=3), "groups must divide"),
        (lambda: ops.route_experts(torch.ones(1, 4), torch.ones(4097, 4), 1), "1 to 4096 rows"),
        (lambda: ops.expert_mlp(torch.ones(1, 4), torch.ones(1, 1).long(), *torch.ones(2, 3, 4, 4)), "gate_up must"),
        (lambda: ops.weighted_sum(torch.ones(1, 2, 4), torch.ones(1, 3)), "shares must"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
