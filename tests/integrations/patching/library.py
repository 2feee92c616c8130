"""Pretending that a library has released other code, or trusting that it has not."""

import inspect
from types import FunctionType, SimpleNamespace
from unittest import mock

import kinetrope
from kinetrope.integrations import _methods
from kinetrope.integrations.patching import _patch

_REHEARSED = set()


def rewrite(monkeypatch, owner, name, code):
    """As if `code` had been written in the library's own file, and were there before the process began."""
    monkeypatch.setattr(_methods, "_SURVEYS", SimpleNamespace())
    monkeypatch.setattr(
        owner, name, code and FunctionType(code.__code__, vars(inspect.getmodule(owner)), name, code.__defaults__)
    )


def quick_patch(model, **options):
    """`patch`, but each class's miniature runs only once in a session, since it takes longer than most tests."""
    check = _patch._check_on_miniature

    def once(recipe, name):
        if name not in _REHEARSED:
            check(recipe, name)
            _REHEARSED.add(name)

    with mock.patch.object(_patch, "_check_on_miniature", once):
        return kinetrope.patch(model, **options)
