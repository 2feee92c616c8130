"""Packages whose names load on first use, so that taking one imports no other, and the command line no torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def exports(package: str, homes: dict[str, str]) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`. `homes` gives the names that each of its modules holds."""
    found = {name: home for home, names in homes.items() for name in names.split()}
    public = sorted(found)

    def get(name: str) -> Any:
        if name not in found:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"{package}.{found[name]}")
        return module if name == found[name] else getattr(module, name)

    return get, lambda: sorted({*vars(sys.modules[package]), *public}), public
