"""A user's function in an op's place."""

import inspect
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from importlib import import_module, util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinetrope.runtime import TARGETS, watching
from kinetrope.runtime.dispatch import OPS, PublicOp
from kinetrope.runtime.offline.tracer import Traffic, tracing_others
from kinetrope.verify.accuracy import Function, outputs_of
from kinetrope.verify.builder import without_defaults
from kinetrope.verify.problem import Problem, UserFunction, tensors_in


class Misbehaviour(Exception):
    """A fault besides a wrong result, such as a changed input."""


def load_user_function(name: str) -> UserFunction:
    """From `MODULE:FUNCTION`, where the module may be in the current folder, or the path of a file."""
    place, _, attribute = name.strip().rpartition(":")
    if not place or not attribute.isidentifier():
        raise ValueError(f"--with takes MODULE:FUNCTION, such as my_kernels.py:rms_norm, got {name!r}")
    try:
        module = _import(place)
    except (Exception, SystemExit) as error:
        raise ImportError(f"cannot import {place}: {type(error).__name__}: {error}".partition("\n")[0]) from None
    if not callable(function := getattr(module, attribute, None)):
        raise ImportError(f"{place} has no function {attribute}")
    return UserFunction(name.strip(), function)


def _import(place: str) -> Any:
    if not place.endswith(".py") and not os.path.dirname(place):
        sys.path.insert(0, os.getcwd())
        return import_module(place)
    path = Path(os.path.expanduser(place)).resolve()
    path = path if path.suffix == ".py" else path.with_name(f"{path.name}.py")
    spec: Any = util.spec_from_file_location(f"user_{path.stem}", path)
    sys.path.append(str(path.parent))  # for what it imports from beside itself
    module = sys.modules[spec.name] = util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _as_it_takes_them(
    op: str, function: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[list[Any], dict[str, Any]]:
    """A call with no argument that has its default, so that a function need take only those that it handles."""
    signature = inspect.signature(OPS[op])
    named = without_defaults(op, signature.bind(*args, **kwargs).arguments)
    positional = [named.pop(name) for name, each in signature.parameters.items() if each.default is each.empty]
    try:
        theirs = inspect.signature(function)
    except ValueError:  # it is built in
        return positional, named
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in theirs.parameters.values()):
        if lacking := [name for name in named if name not in theirs.parameters]:
            raise NotImplementedError(f"takes no {', '.join(lacking)}")
    # The case means the op's defaults, whatever the function's own are.
    for name in list(theirs.parameters)[len(positional) :]:
        if name in signature.parameters and signature.parameters[name].default is not inspect.Parameter.empty:
            named.setdefault(name, signature.parameters[name].default)
    return positional, named


def _watched(op: str, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    names = dict(zip(inspect.signature(OPS[op]).parameters, args, strict=False)) | kwargs
    inputs = [(name, x) for name, value in names.items() for x in tensors_in(value)]
    before = [x.detach().clone() for _, x in inputs]
    result = function(*args, **kwargs)
    for (name, x), original in zip(inputs, before, strict=True):
        if not _same(x, original):
            raise Misbehaviour(f"it changed its input {name}")
    if op == "ring_append":
        return ()
    if not isinstance(result, Tensor | tuple | list):
        raise Misbehaviour(f"it returned {type(result).__name__}, where the op returns tensors")
    first, second = [x.detach().clone() for x in outputs_of(result)], outputs_of(function(*args, **kwargs))
    if not all(map(_same, first, second)):
        raise Misbehaviour("two calls with the same inputs gave different results")
    if {x.data_ptr() for x in outputs_of(result)} & {y.data_ptr() for y in second} - {
        0,
        *(x.data_ptr() for _, x in inputs),
    }:
        raise Misbehaviour("a second call overwrites the first one's result")
    return result


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def standing_in(problem: Problem, op: str, function: Callable[..., Any], watched: bool = True) -> Problem:
    def through(run: Function) -> Function:
        def substituted(*inputs: Tensor) -> Any:
            calls = []

            def theirs(*args: Any, **kwargs: Any) -> Any:
                calls.append(op)
                positional, named = _as_it_takes_them(op, function, args, kwargs)
                return _watched(op, function, positional, named) if watched else function(*positional, **named)

            with watching(PublicOp, lambda called, ours: theirs if called.name == op else ours):
                result = run(*inputs)
            if not calls:
                raise NotImplementedError(f"is not called, as this case runs another form of {op}")
            if any(x.requires_grad for x in inputs) and not any(y.requires_grad for y in outputs_of(result)):
                raise NotImplementedError("gives no gradient")
            return result

        return substituted

    return replace(problem, op=through(problem.op), checked=problem.checked and through(problem.checked))


def on_any_device(device: torch.device, compiled: bool = False) -> AbstractContextManager[list[Traffic]]:
    """Yields the traffic of the kernels that had to be interpreted, which may be `compiled` for an H100 too."""
    if device.type != "cpu" or not util.find_spec("triton"):
        return nullcontext([])
    return tracing_others(TARGETS["sm_90"] if compiled else None)


def why_not(error: NotImplementedError) -> str:
    text = str(error).partition("\n")[0][:200]
    is_ours = text.startswith(("takes no", "is not called", "gives no", "launches no"))
    return text if is_ours else f"is not implemented{f' ({text})' * bool(text)}"
