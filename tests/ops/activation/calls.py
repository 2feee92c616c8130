"""This family's calls, for the tests of what all ops promise."""

from functools import partial

from kinetrope import ops
from tests import formulas
from tests.ops.support import Call


def _activation(make, n, function):
    inputs = {"x": make(3, 3 * n, 40), "up": make(3, 3 * n, 40), "bias": make(3, 40)}
    return Call(ops.activation, formulas.activation, inputs, {"function": function})


BUILDERS = {
    "activation": partial(_activation, function="gelu_tanh"),
}
