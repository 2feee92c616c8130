"""This family's calls, for the tests of what all ops promise."""

from kinetrope import ops
from tests import formulas
from tests.ops import oracles
from tests.ops.support import Call


def _grouped(make, n):
    ends = [2 * n, 2 * n, 4 * n]  # an empty group, and rows in none
    inputs = {"x": make(5 * n, 24), "weight": make(3, 16, 24)}
    return Call(ops.grouped_linear, formulas.grouped_linear, inputs, {"ends": make.integers(ends)})


def _route(make, n):
    def shares(library):  # the choices have no gradient, and tests of their own
        return lambda x, weight, **options: library.route_experts(x, weight, **options)[1]

    inputs = {"x": make(5 * n, 24), "weight": make(12, 24)}
    others = {"count": 3, "bias": make(12), "groups": 3, "kept_groups": 2, "scale": 2.5}
    return Call(shares(ops), shares(formulas), inputs, others)


def _experts(make, n):
    # About 1 / √fan-in, as in a real layer. Otherwise outputs reach hundreds, and their sines hang on the last bit.
    inputs = {"x": make(5 * n, 24), "gate_up": make(3, 32, 24, std=0.25), "down": make(3, 24, 16, std=0.25)}
    return Call(ops.expert_mlp, oracles.expert_mlp, inputs, {"chosen": make.index(4, 5 * n, 2)})


def _weighted_sum(make, n):
    inputs = {"values": make(5 * n, 3, 24), "shares": make(5 * n, 3), "base": make(5 * n, 24)}
    return Call(ops.weighted_sum, formulas.weighted_sum, inputs, {})


BUILDERS = {
    "grouped_linear": _grouped,
    "route_experts": _route,
    "expert_mlp": _experts,
    "weighted_sum": _weighted_sum,
}
