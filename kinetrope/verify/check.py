"""Checking a case against float64: with our kernels, or with a user's function in the op's place."""

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, astuple, dataclass, replace
from traceback import extract_tb
from typing import Any

import torch

import kinetrope
from kinetrope.ops import Quantized
from kinetrope.runtime import TARGETS, UnsupportedError, poisoning, recording, target_of
from kinetrope.runtime.context import CPU, CPU_DECODE, HOPPER, TRITON, targeting
from kinetrope.runtime.offline.tracer import Traffic
from kinetrope.verify.accuracy import Accuracy, compare, outputs_of, worst
from kinetrope.verify.hard import NOT_FINITE, USUAL, VALUES
from kinetrope.verify.machine import Machine
from kinetrope.verify.problem import Case, Filler, Problem, Workload
from kinetrope.verify.survey import survey, why_rejected
from kinetrope.verify.user_functions import Misbehaviour, on_any_device, standing_in, why_not

TOO_LARGE = "does not fit in the GPU's free memory"
NO_FP8 = "needs FP8, and so sm_89 or later"
# An H100's tiles, on so few processors that some small cases fill them, as real ones do, and others are split.
_INTERPRETED = replace(TARGETS["sm_90"], processors=4)


@dataclass(frozen=True)
class Check:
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
    input: str = USUAL
    command: str | None = None  # which repeats it, if it failed

    @property
    def failed(self) -> bool:
        return not self.passed and self.absent is None

    @property
    def why(self) -> str:
        """Of a failure."""
        spoilt = "it hides that value, or spreads it to another row"
        why = self.failure or (spoilt if self.input in NOT_FINITE else "its result has a NaN or an infinity")
        if self.failure is None and self.error is not None:
            why = f"its error is {self.error:.2e}, and {self.allowed or 0:.2e} is allowed"
        return f"{self.direction}: {why}, on the input {self.input!r}. To repeat it:\n    {self.command}"


def verify_case(
    case: Case, dtype: torch.dtype, device: torch.device, real: bool = False, backend: str = TRITON
) -> list[Row]:
    """Hard inputs are small even if `real`, and tell nothing more where the usual one fails."""
    rows: list[Row] = []
    for name in case.inputs:
        workload, fill = case.real if real and name == USUAL else case.small, Filler(device, dtype, input=name)
        found = list(_judged(case, blank_row(case, dtype, device, backend, name), workload, fill, backend))
        words = ["kinetrope", "verify", case.op, f"--shapes={case.name.removesuffix('+custom')}", *case.chosen_by]
        words += [f"--dtype={dtype_name(dtype)}", f"--inputs={name}", f"--device={device}", *["--real"] * real]
        words += [f"--with={case.user.name}"] if case.user else []
        rows += [replace(row, command=shlex.join(words)) if row.failed else row for row in found]
        if name == USUAL and (any(row.failed for row in found) or not any(row.passed for row in found)):
            break
    return rows


def _judged(case: Case, row: Row, workload: Workload, fill: Filler, backend: str) -> Iterator[Row]:
    """Forward, and then any backward. An error becomes a row that has failed, and a lack of memory one that is absent.

    Without a GPU, a user's kernels are interpreted with every access checked, and compiled for the usual input.
    """
    try:
        problem = workload.build(fill)
        if case.user:
            torch.compiler.reset()  # or a compiled function would reach its limit of shapes, and then run eagerly
            problem = standing_in(problem, case.op, case.user.function)
        elif not _is_served(problem, backend, fill.device):
            return
        for direction in ("forward", "backward")[: 1 + (problem.backward_kernel and backend != CPU)]:
            row = replace(row, direction=direction, shape=problem.workload.shape)
            running = on_any_device(fill.device, fill.input == USUAL) if case.user else _on_route(backend, fill.device)
            with running as traffic:
                found = check(problem, direction == "backward")
            error, allowed, misfit = astuple(found.accuracy)
            kernels = tuple(dict.fromkeys(each.kernel for each in traffic)) if case.user else found.kernels
            if case.user and not kernels and fill.device.type == "cpu":
                row = replace(row, ran_on="pytorch")
            failure = misfit if kernels or case.user else "no kernel ran"
            numbers: dict[str, Any] = {"error": _if_finite(error), "allowed": _if_finite(allowed), "loss": found.loss}
            yield replace(row, passed=error <= allowed and not failure, kernels=kernels, failure=failure, **numbers)
            if not found.accuracy.passed:
                return
    except (torch.OutOfMemoryError, UnsupportedError) as error:
        yield replace(row, absent=NO_FP8 if isinstance(error, UnsupportedError) else TOO_LARGE)
    except Exception as error:
        if case.user and isinstance(error, NotImplementedError):
            yield replace(row, absent=why_not(error))
        else:
            yield replace(row, failure=str(error) if isinstance(error, Misbehaviour) else describe_failure(error))


def _is_served(problem: Problem, backend: str, device: torch.device) -> bool:
    if backend == TRITON and device.type == "cpu":
        return True
    with kinetrope.backend(CPU if backend == CPU else "auto"):
        calls = survey(problem)
    if backend == CPU:
        return calls[0].chosen.route.name in (CPU, CPU_DECODE)
    if why := why_rejected(backend, calls):
        raise Misbehaviour(why)
    return backend != HOPPER or HOPPER in calls[0].gpu_routes


@contextmanager
def _on_route(backend: str, device: torch.device) -> Iterator[list[Traffic]]:
    with kinetrope.backend(backend), targeting(_INTERPRETED if device.type == "cpu" else None):
        yield []


def _if_finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def kernel_routes(device: torch.device) -> list[str]:
    """The routes to our GPU kernels that this device may have."""
    return [TRITON, HOPPER] if target_of(device).name == "sm_90" else [TRITON]


def blank_row(case: Case, dtype: torch.dtype, device: torch.device, backend: str, name: str = USUAL) -> Row:
    ran_on = "gpu" if device.type == "cuda" else "cpu" if backend == CPU else "interpreter"
    row = Row(case.id, dtype_name(dtype), "forward", case.small.shape, ran_on, route=backend, input=name)
    return replace(row, function=case.user.name, route=None) if case.user else row


def report_json(machine: Machine, rows: Sequence[Row]) -> str:
    return machine.report("verify", passed=not any(row.failed for row in rows), checks=[asdict(row) for row in rows])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_failure(error: BaseException) -> str:
    in_compiler = hasattr(error, "error_message")  # whose own text begins with lines of the source
    while error.__cause__ is not None:  # Triton wraps an error once for each function it passes through
        error = error.__cause__
    lines = str(getattr(error, "error_message", None) or error).strip().splitlines()
    lines += [frame.line or "" for frame in extract_tb(error.__traceback__)[-1:]] + [""]  # for a bare assert
    return "Triton cannot compile it: " * in_compiler + f"{type(error).__name__}: {lines[0][:200]}"


def check(problem: Problem, backward: bool = False) -> Check:
    """Judge a problem on the current backend."""
    options: dict[str, Any] = {"backward": backward, "exact": problem.exact, "tokenwise": problem.tokenwise}
    # A row of attention's gradients is the difference of terms that may be far larger.
    options |= {"by_row": not (backward and problem.flops), "input": problem.input, "nudge": _nudge(problem)}
    with _without_tf32(), poisoning(), recording() as launches:
        accuracies = compare(problem.checked or problem.op, problem.formula, problem.inputs, **options)
    kernels = tuple(dict.fromkeys(launch.name for launch in launches))
    return Check(worst(accuracies), kernels, _loss(problem))


def _nudge(problem: Problem) -> float:
    """Hard inputs magnify the roundings that a right kernel makes: in float32, of long sums, and of operands."""
    if problem.input == USUAL or not problem.flops:
        return 2**-22 * (problem.input != USUAL)
    operands = max(2**-8 * bool(problem.without_8_bits), torch.finfo(problem.inputs[0].dtype).eps / 2)
    return max(2**-19, operands * (problem.input in VALUES))


def _loss(problem: Problem) -> float | None:
    if problem.without_8_bits is None or problem.input != USUAL:
        return None
    is_append = "self" in problem.arguments  # which returns nothing, and would change its ring
    result = outputs_of((problem.checked if problem.checked and is_append else problem.op)(*problem.inputs))
    found = Quantized(*result[-2:]).dequantize() if any(x.itemsize == 1 for x in result) else result[-1]
    wide = problem.without_8_bits()
    exact = outputs_of(wide.formula(*(x.double() for x in wide.inputs)))[-1]
    return _if_finite(float((found - exact).norm() / exact.norm()))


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
