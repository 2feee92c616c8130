"""One call of each form of each op, from its family's `calls.py`. Lengths are multiples of `n`."""

from importlib import import_module
from pathlib import Path

import pytest

from tests.ops.support import Maker

FAMILIES = [
    import_module(f"tests.ops.{file.parent.name}.calls") for file in sorted(Path(__file__).parent.glob("*/calls.py"))
]
_BUILDERS = {name: builder for family in FAMILIES for name, builder in family.BUILDERS.items()}
NAMES = tuple(_BUILDERS)
every_call = pytest.mark.parametrize("name", NAMES)


def build(name, n=2, **making):
    return _BUILDERS[name](Maker(**making), n)
