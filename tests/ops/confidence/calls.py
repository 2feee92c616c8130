"""This family's calls, for the tests of what all ops promise."""

from kinetrope import ops
from tests import formulas
from tests.ops.support import Call


def _confidence(make, n):
    def probabilities(library):  # the tokens have no gradient, and tests of their own
        return lambda logits, **options: library.token_confidence(logits, **options)[1]

    return Call(probabilities(ops), probabilities(formulas), {"logits": make(3, 3 * n, 40)}, {"temperature": 0.7})


BUILDERS = {
    "token_confidence": _confidence,
}
