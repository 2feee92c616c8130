"""This family's calls, for the tests of what all ops promise."""

from kinetrope import ops
from tests import formulas
from tests.ops import oracles
from tests.ops.support import Call


def _adaln(make, n):
    inputs = {"x": make(3, 3 * n, 40), "scale": make(3, 40), "shift": make(3, 3, 1, 40)}
    return Call(ops.adaln, formulas.adaln, inputs | {"weight": make(40), "bias": make(40)}, {"eps": 0.1})


def _adaln_indexed(make, n):
    inputs = {"x": make(5 * n, 24), "scale": make(4, 24), "shift": make(4, 24)}
    return Call(ops.adaln, formulas.adaln, inputs, {"norm": "rms", "index": make.index(4, 5 * n)})


def _gated_residual(make, n):
    inputs = {"x": make(3, 3 * n, 40), "branch": make(3, 3 * n, 40), "gate": make(1, 3, 40)}
    return Call(ops.gated_residual, formulas.gated_residual, inputs, {})


def _residual_adaln(make, n):
    inputs = {"x": make(3, 3 * n, 40), "branch": make(3, 3 * n, 40), "weight": make(40)}
    inputs |= {name: make(4, 40) for name in ("gate", "scale", "shift")}
    return Call(ops.residual_adaln, oracles.residual_adaln, inputs, {"index": make.index(4, 3, 3 * n)})


BUILDERS = {
    "adaln": _adaln,
    "adaln-indexed": _adaln_indexed,
    "gated_residual": _gated_residual,
    "residual_adaln": _residual_adaln,
}
