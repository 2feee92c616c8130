"""Checking a case against float64: with our kernels, or with a user's function in the op's place."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from importlib import import_module, util
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kinetrope
from kinetrope.ops import Quantized
from kinetrope.runtime import TARGETS, UnsupportedError, poisoning, recording, target_of, watching
from kinetrope.runtime.context import CPU, CPU_DECODE, HOPPER, TRITON, targeting
from kinetrope.runtime.dispatch import OPS, PublicOp
from kinetrope.runtime.offline.tracer import tracing_others
from kinetrope.verify.accuracy import Accuracy, Function, compare, outputs_of, worst
from kinetrope.verify.builder import without_defaults
from kinetrope.verify.cases import Case
from kinetrope.verify.machine import Machine
from kinetrope.verify.problem import Filler, Problem, Workload, tensors_in
from kinetrope.verify.survey import survey, why_rejected

TOO_LARGE = "does not fit in the GPU's free memory"
NO_FP8 = "needs FP8, and so sm_89 or later"


@dataclass(frozen=True)
class Check:
    direction: str  # "forward" or "backward"
    accuracy: Accuracy  # of the output or gradient that came closest to its limit
    kernels: tuple[str, ...]
    loss: float | None = None

    @property
    def passed(self) -> bool:
        return self.accuracy.passed and bool(self.kernels)


@dataclass(frozen=True)
class Row:
    """One line of `kinetrope verify`."""

    id: str
    dtype: str
    direction: str
    shape: str
    ran_on: str  # "gpu", "interpreter", "cpu" for a CPU kernel, or "pytorch" for a user's function without one
    passed: bool = False
    error: float | None = None  # None where it is not finite
    allowed: float | None = None
    kernels: tuple[str, ...] = ()
    failure: str | None = None
    absent: str | None = None  # why it could not be checked here, which is no failure
    loss: float | None = None  # what 8 bits cost: the relative error against float64 without them
    function: str | None = None  # a user's, which ran in the op's place
    route: str | None = TRITON  # of ours, where there is no such function

    @property
    def failed(self) -> bool:
        return not self.passed and self.absent is None


def verify_case(
    case: Case, dtype: torch.dtype, device: torch.device, real: bool = False, backend: str = "triton"
) -> list[Row]:
    """An error becomes a row that has failed, and a lack of memory one that is absent."""
    workload = case.real if real else case.small
    blank = blank_row(case, workload, dtype, device)
    blank = replace(blank, ran_on="cpu" if backend == CPU else blank.ran_on, route=backend)
    try:
        if device.type == "cuda":
            with kinetrope.backend("auto"):
                calls = survey(workload.build(Filler(device, dtype)))
            if backend == HOPPER and HOPPER not in calls[0].gpu_routes:
                return []
            if why := why_rejected(backend, calls):
                return [replace(blank, failure=why)]
        checks = verify(workload, dtype, device, backend)
    except torch.OutOfMemoryError:
        return [replace(blank, absent=TOO_LARGE)]
    except UnsupportedError:
        return [replace(blank, absent=NO_FP8)]
    except Exception as error:
        return [replace(blank, failure=describe_failure(error))]
    return [row_of(blank, each) for each in checks]


def kernel_routes(device: torch.device) -> list[str]:
    """The routes to our GPU kernels that this device may have."""
    return [TRITON, HOPPER] if target_of(device).name == "sm_90" else [TRITON]


def row_of(blank: Row, found: Check) -> Row:
    return replace(
        blank,
        direction=found.direction,
        passed=found.passed,
        error=found.accuracy.error if math.isfinite(found.accuracy.error) else None,
        allowed=found.accuracy.allowed if math.isfinite(found.accuracy.allowed) else None,
        kernels=found.kernels,
        loss=found.loss,
        failure=found.accuracy.misfit if found.kernels else "no kernel ran",
    )


def blank_row(case: Case, workload: Workload, dtype: torch.dtype, device: torch.device) -> Row:
    return Row(case.id, dtype_name(dtype), "forward", workload.shape, "gpu" if device.type == "cuda" else "interpreter")


def report_json(machine: Machine, rows: Sequence[Row]) -> str:
    return machine.report("verify", passed=not any(row.failed for row in rows), checks=[asdict(row) for row in rows])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_failure(error: BaseException) -> str:
    while error.__cause__ is not None:  # Triton wraps an error once for each function it passes through
        error = error.__cause__
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:200]}"


def verify(workload: Workload, dtype: torch.dtype, device: torch.device, backend: str = "triton") -> list[Check]:
    """Run a workload's kernels, and its backward ones if any. Interpreted, they take an H100's tiles."""
    problem = workload.build(Filler(device, dtype))
    with kinetrope.backend(backend), targeting(TARGETS["sm_90"] if device.type == "cpu" else None):
        if backend == "cpu":
            return [check(problem)] if survey(problem)[0].chosen.route.name in (CPU, CPU_DECODE) else []
        return [check(problem, backward) for backward in (False, True)[: 1 + problem.backward_kernel]]


def check(problem: Problem, backward: bool = False) -> Check:
    """Judge a problem on the current backend."""
    with _without_tf32(), poisoning(), recording() as launches:
        op = problem.checked or problem.op
        accuracies = compare(
            op, problem.formula, problem.inputs, backward=backward, exact=problem.exact, tokenwise=problem.tokenwise
        )
    kernels = tuple(dict.fromkeys(launch.name for launch in launches))
    return Check("backward" if backward else "forward", worst(accuracies), kernels, _loss(problem))


def _loss(problem: Problem) -> float | None:
    if problem.without_8_bits is None:
        return None
    seen = outputs_of(problem.checked(*problem.inputs)) if problem.checked else []  # before the op changes a ring
    result = outputs_of(problem.op(*problem.inputs)) or seen
    found = Quantized(*result[-2:]).dequantize() if any(x.itemsize == 1 for x in result) else result[-1]
    wide = problem.without_8_bits()
    exact = outputs_of(wide.formula(*(x.double() for x in wide.inputs)))[-1]
    loss = float((found - exact).norm() / exact.norm())
    return loss if math.isfinite(loss) else None


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Or the plain formula would earn float32 kernels a thousand times the room."""
    products: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        for each in products:  # first, since the older setting cannot be read while one of these contradicts it
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
            each.fp32_precision = "ieee"
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


class UserFunction(NamedTuple):
    name: str
    function: Callable[..., Any]


class Misbehaviour(Exception):
    """A function changed its inputs, or did not repeat its result."""


def load_user_function(name: str) -> UserFunction:
    """From `MODULE:FUNCTION`, where the module may be in the current folder, or the path of a file."""
    place, _, attribute = name.strip().rpartition(":")
    if not place or not attribute.isidentifier():
        raise ValueError(f"--with takes MODULE:FUNCTION, such as my_kernels.py:rms_norm, got {name!r}")
    try:
        module = _import(place)
    except (Exception, SystemExit) as error:
        raise ImportError(f"cannot import {place}: {describe_failure(error)}") from None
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
    first = [x.detach().clone() for x in outputs_of(result)]
    if not all(map(_same, first, outputs_of(function(*args, **kwargs)))):
        raise Misbehaviour("two calls with the same inputs gave different results")
    return result


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def standing_in(problem: Problem, op: str, function: Callable[..., Any]) -> Problem:
    def through(run: Function) -> Function:
        def substituted(*inputs: Tensor) -> Any:
            calls = []

            def theirs(*args: Any, **kwargs: Any) -> Any:
                calls.append(op)
                return _watched(op, function, *_as_it_takes_them(op, function, args, kwargs))

            with watching(PublicOp, lambda called, ours: theirs if called.name == op else ours):
                result = run(*inputs)
            if not calls:
                raise NotImplementedError(f"is not called, as this case runs another form of {op}")
            if any(x.requires_grad for x in inputs) and not any(y.requires_grad for y in outputs_of(result)):
                raise NotImplementedError("gives no gradient")
            return result

        return substituted

    return replace(problem, op=through(problem.op), checked=problem.checked and through(problem.checked))


def on_any_device(device: torch.device) -> AbstractContextManager[list[str]]:
    """Yields the names of the kernels that had to be interpreted."""
    return tracing_others() if device.type == "cpu" and util.find_spec("triton") else nullcontext([])


def verify_user_function(
    user: UserFunction, case: Case, dtype: torch.dtype, device: torch.device, real: bool = False
) -> list[Row]:
    """As `verify_case`. Without a GPU its Triton kernels are interpreted, and every access is checked."""
    workload = case.real if real else case.small
    problem = standing_in(workload.build(Filler(device, dtype)), case.op, user.function)
    rows = []
    for direction in ("forward", "backward")[: 1 + problem.backward_kernel]:
        row = replace(blank_row(case, workload, dtype, device), direction=direction, function=user.name, route=None)
        with on_any_device(device) as interpreted:
            try:
                found = check(problem, direction == "backward")
                accuracy = found.accuracy
                row = replace(row_of(row, found), passed=accuracy.passed, failure=accuracy.misfit)
            except NotImplementedError as error:
                row = replace(row, absent=why_not(error))
            except Exception as error:
                row = replace(row, failure=str(error) if isinstance(error, Misbehaviour) else describe_failure(error))
        ran_on = row.ran_on if interpreted or device.type != "cpu" else "pytorch"
        rows.append(replace(row, ran_on=ran_on, kernels=tuple(dict.fromkeys(interpreted))))
        if not row.passed:
            break
    return rows


def why_not(error: NotImplementedError) -> str:
    text = str(error).partition("\n")[0][:200]
    is_ours = text.startswith(("takes no", "is not called", "gives no"))
    return text if is_ours else f"is not implemented{f' ({text})' * bool(text)}"
