"""The plain formulas under one name, as `formulas.adaln`. Each is written in its family's module of `workloads`."""

from typing import Any

from kinetrope.bench.cases import FAMILIES


def __getattr__(name: str) -> Any:
    for family in FAMILIES:
        if getattr(vars(family).get(name), "__module__", None) == family.__name__:
            return getattr(family, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
