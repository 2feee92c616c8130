"""This family's calls, for the tests of what all ops promise."""

from kinetrope import ops
from tests.ops import oracles
from tests.ops.support import Call


def _rope(make, n):
    cos, sin = make.table(3 * n, 8)
    inputs = {"q": make(3, 3 * n, 4, 16), "k": make(3, 3 * n, 3, 16)}
    return Call(ops.rope, oracles.rope, inputs, {"cos": cos, "sin": sin})


def _rope_head_norm(make, n):
    cos, sin = make.table(3, 3 * n, 3)
    inputs = {"q": make(3, 3 * n, 4, 24), "k": make(3, 3 * n, 3, 24), "q_weight": make(24), "k_weight": make(24)}
    return Call(ops.rope, oracles.rope, inputs, {"cos": cos, "sin": sin, "norm": "head", "eps": 0.1})


def _rope_token_norm(make, n):
    cos, sin = make.table(5 * n, 6)
    inputs = {"q": make(5 * n, 3, 16), "q_weight": make(48)}
    return Call(
        ops.rope, oracles.rope, inputs, {"k": None, "cos": cos, "sin": sin, "norm": "token", "interleaved": True}
    )


def _rope_mean_square(make, n):
    cos, sin = make.table(1, 5 * n, 8)
    inputs = {"q": make(3, 5 * n, 3, 24), "k": make(3, 5 * n, 1, 24), "k_weight": make(24)}
    inputs |= {"q_mean_square": make.positive(3, 5 * n), "k_mean_square": make.positive(3, 5 * n)}
    return Call(ops.rope, oracles.rope, inputs, {"cos": cos, "sin": sin, "norm": "token"})


def _value_residual(make, n):
    cos, sin = make.table(3 * n, 8)
    inputs = {"q": make(3, 3 * n, 4, 24)} | {name: make(3, 3 * n, 3, 24) for name in ("k", "v", "first_v")}

    def formula(q, k, v, first_v, share, **options):
        return *oracles.rope(q, k, **options), v + share.to(v.dtype) * (first_v - v)

    others = {"cos": cos, "sin": sin, "share": make(1)[0], "norm": "head"}
    return Call(ops.rope_with_value_residual, formula, inputs, others)


BUILDERS = {
    "rope": _rope,
    "rope-head_norm": _rope_head_norm,
    "rope-token_norm": _rope_token_norm,
    "rope-mean_square": _rope_mean_square,
    "rope-value_residual": _value_residual,
}
