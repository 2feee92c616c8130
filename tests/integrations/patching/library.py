"""Pretending that a library has released other code."""

import inspect
from types import FunctionType, SimpleNamespace

from kinetrope.integrations import _stock_code


def rewrite(monkeypatch, owner, name, code):
    """As if `code` had been written in the library's own file, and were there before the process began."""
    monkeypatch.setattr(_stock_code, "_SURVEYS", SimpleNamespace())
    monkeypatch.setattr(
        owner, name, code and FunctionType(code.__code__, vars(inspect.getmodule(owner)), name, code.__defaults__)
    )
