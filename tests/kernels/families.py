"""The expectations of all families together."""

from importlib import import_module
from pathlib import Path

from kinetrope.verify.builder import Int8Scores
from kinetrope.verify.cases import CASES

_FILES = sorted(Path(__file__).parent.glob("*/expectations.py"))
_FAMILIES = [import_module(f"tests.kernels.{file.parent.name}.expectations") for file in _FILES]
EXPECTED = {op: expected for family in _FAMILIES for op, expected in family.EXPECTED.items()}
# Between them, these launch each kernel in its largest form.
LARGEST = [name for family in _FAMILIES for name in family.LARGEST]
BY_ID = {case.id: case for case in CASES}


def in_8_bits(case):
    return hasattr(case.real, "bits") or isinstance(case.real, Int8Scores)
