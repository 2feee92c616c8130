"""The plain formulas under one name, as `formulas.adaln`. Each is written in its family's `formula.py`."""

import sys

import kinetrope.verify.cases  # noqa: F401  (which imports them all)

MODULES = [
    module for name, module in sys.modules.items() if name.startswith("kinetrope.ops.") and name.endswith(".formula")
]


def __getattr__(name):
    for module in MODULES:
        if getattr(vars(module).get(name), "__module__", None) == module.__name__:
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
