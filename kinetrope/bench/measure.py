"""Benchmarking one case: check it, then time our op and its peers."""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import kinetrope
from kinetrope import _torch
from kinetrope.bench.account import replays
from kinetrope.bench.peers import COPY, EAGER, PEERS, ROUTE_PREFIX, ROUTES, Absent, SetUps
from kinetrope.bench.problem import Benchmark, Training, benchmark_of
from kinetrope.bench.results import NOT_ASKED, OURS, CaseResult
from kinetrope.bench.timing import Stopwatch, ceilings, input_sets, race, single_run, stopwatch
from kinetrope.models.building import check_fits
from kinetrope.runtime import UnsupportedError
from kinetrope.verify.accuracy import Function, outputs_of
from kinetrope.verify.cases import Case
from kinetrope.verify.check import TOO_LARGE, check, describe_failure, dtype_name, verify_case
from kinetrope.verify.problem import Filler, Workload, bytes_of
from kinetrope.verify.survey import Survey, other_routes, survey, why_rejected
from kinetrope.verify.user_functions import standing_in, why_not

INTERPRETED = "needs a GPU for its Triton kernel, and an interpreter's time means nothing"
_ANOTHER_FUNCTION = 0.1  # relative error from which a peer is not rounding, but computing something else


class Disagreement(Exception):
    """Two implementations of one call give different results."""


def workload_for(case: Case, device: torch.device) -> Workload:
    return case.real if device.type == "cuda" else case.medium


def blank_result(case: Case, dtype: torch.dtype, device: torch.device) -> CaseResult:
    workload = workload_for(case, device)
    return CaseResult(case.id, dtype_name(dtype), workload.shape, repr(workload), function=case.user and case.user.name)


def measure(case: Case, dtype: torch.dtype, device: torch.device, peers: Collection[str]) -> CaseResult:
    """Ours is what `auto` takes: the subject, or a peer of a user's function. An error becomes a `failure`."""
    result = blank_result(case, dtype, device)
    try:
        with _benchmarking(device):
            return _measure(case, dtype, device, peers)
    except (Absent, UnsupportedError) as error:
        return replace(result, absent={result.subject: str(error)})
    except torch.OutOfMemoryError:
        return replace(result, absent={result.subject: TOO_LARGE})
    except Exception as error:
        if case.user and isinstance(error, NotImplementedError):
            return replace(result, absent={result.subject: why_not(error)})
        return replace(result, failure=describe_failure(error))


def warm(case: Case, dtype: torch.dtype, device: torch.device, peers: Collection[str]) -> None:
    """Call everything once, which leaves its compiled code in the caches on disk for `measure`."""
    with _benchmarking(device), suppress(Absent, UnsupportedError, torch.OutOfMemoryError):
        problem = benchmark_of(workload_for(case, device).build(Filler(device, dtype)))
        for name, set_up in _implementations(problem, _survey(problem, device) if ROUTES in peers else []).items():
            if name == OURS or name.startswith(ROUTE_PREFIX) or (name in peers and PEERS[name].compiles):
                with suppress(Absent):
                    set_up()(*problem.inputs)


@contextmanager
def _benchmarking(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # graphs, events and memory statistics are the current device's
    try:
        with kinetrope.backend("auto"), torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch")  # a back end that declines is listed as absent
            yield
    finally:
        torch.compiler.reset()  # or the next case's shapes count against the limit on recompiling
        torch.cuda.empty_cache()


def _measure(case: Case, dtype: torch.dtype, device: torch.device, peers: Collection[str]) -> CaseResult:
    result, workload = blank_result(case, dtype, device), workload_for(case, device)
    if case.model == "recorded" and device.type == "cpu":  # which is not shrunk, and is checked in float64
        moved = workload.build(Filler(torch.device("meta"), dtype)).least_bytes
        try:
            check_fits("its check", 24 * moved // dtype.itemsize, device)
        except ValueError as error:
            raise Absent(f"as {error}") from None
    if case.user and (failure := _verify_users(case, dtype, device, isinstance(workload, Training))):
        return replace(result, failure=failure)
    first = benchmark_of(workload.build(Filler(device, dtype)))
    result = replace(result, least_bytes=first.least_bytes, flops=first.flops, ceilings=ceilings(device, dtype))
    judged, backward = first.forward or first, first.forward is not None
    for each in [judged] * first.judged + ([standing_in(judged, case.op, case.user.function)] if case.user else []):
        if not (accuracy := check(each, backward).accuracy).passed:
            return replace(result, failure=f"wrong result: {accuracy}")
    others = range(1, 1 if first.once else input_sets(first.least_bytes, device))
    problems = [first, *(benchmark_of(workload.build(Filler(device, dtype, seed))) for seed in others)]
    expected = [] if first.once else outputs_of(first.op(*first.inputs))
    surveyed = _survey(first, device)
    with_routes = surveyed if ROUTES in peers else []
    result = replace(result, route=surveyed[0].chosen.route.name if surveyed and first.judged else None)

    stopwatches: dict[str, Stopwatch] = {}
    absent = {}
    for name in _implementations(first, with_routes):
        if name not in (OURS, EAGER, result.subject, *peers) and not name.startswith(ROUTE_PREFIX):
            absent[name] = NOT_ASKED
            continue
        try:
            calls = [partial(_implementations(problem, with_routes)[name](), *problem.inputs) for problem in problems]
            if first.once:
                outputs, run = single_run(calls[0], device)
                expected = outputs_of(outputs) if name == OURS else expected  # ours is the first
                _check_agreement(outputs_of(outputs), expected, first.exact)
                stopwatches[name] = run
            else:
                if name != result.function:  # which has been held to float64
                    _check_agreement(outputs_of(calls[0]()), expected, first.exact)
                stopwatches[name] = stopwatch(calls, device, first.capturable)
                if backward and device.type == "cpu":
                    stopwatches[name].peak_bytes = _torch.cpu_peak_bytes(calls[0])
        except Exception as error:
            if name in (OURS, result.subject) or (name == EAGER and isinstance(error, Disagreement)):
                raise
            why = str(error) if isinstance(error, Absent) else f"failed: {describe_failure(error)}"
            absent[name] = TOO_LARGE if isinstance(error, torch.OutOfMemoryError) else why
    if COPY in peers and expected and first.judged and not first.flops:
        try:
            stopwatches[COPY] = stopwatch([_copy_like(expected, first.least_bytes) for _ in problems], device)
        except torch.OutOfMemoryError:
            absent[COPY] = TOO_LARGE
    parts = {} if first.judged or first.once else replays(first, device)
    timings = race(stopwatches | {part: stopwatch([call], device, first.capturable) for part, call in parts.items()})
    of_parts = {part: timings.pop(part) for part in parts}
    return replace(result, timings=timings, absent=absent, parts=of_parts or None)


def _verify_users(case: Case, dtype: torch.dtype, device: torch.device, backward: bool) -> str | None:
    """Why a user's function is wrong, on any input. It raises `Absent` if the function cannot be timed."""
    rows = verify_case(replace(case, name=case.name.removesuffix("+backward")), dtype, device)
    torch.compiler.reset()  # so that a compiled function is specialised for the shape that is timed
    if row := next((row for row in rows if row.failed), None):
        return f"{row.function} is wrong: {row.why}"
    if why := rows[0].absent or (backward and rows[1].absent):
        raise Absent(why)
    if rows[0].ran_on == "interpreter":
        raise Absent(INTERPRETED)
    return None


def _survey(problem: Benchmark, device: torch.device) -> list[Survey]:
    """On a CPU the other routes are the interpreter and the twin, whose times tell nothing."""
    if device.type != "cuda" or problem.once:
        return []
    return survey(problem.forward or problem, run=True, gradients=problem.forward is not None)


def _implementations(problem: Benchmark, calls: list[Survey]) -> SetUps:
    def on(route: str) -> Function:
        if why := why_rejected(route, calls):
            raise Absent(f"as {why}")
        return kinetrope.backend(route)(problem.op)

    routes = {ROUTE_PREFIX + route: partial(on, route) for route in other_routes(calls)}
    return {OURS: lambda: problem.op, **problem.peers, **routes}


def _check_agreement(outputs: list[Tensor], expected: list[Tensor], exact: bool) -> None:
    """An op that returns nothing leaves nothing to compare."""
    for output, ours in zip(outputs, expected, strict=False):
        ours = ours.float()  # a difference of uint8 frames would wrap around
        allowed = (0 if exact else _ANOTHER_FUNCTION) * ours.norm()
        if output.shape != ours.shape or not (output.float() - ours).norm() <= allowed:
            raise Disagreement("its result is not ours")


def _copy_like(outputs: list[Tensor], least_bytes: int) -> Callable[[], object]:
    """A copy that moves as many bytes as an op does, and allocates the same outputs."""
    sources = [output.clone() for output in outputs]
    others = max(least_bytes // 2 - bytes_of(*outputs), 0) // 4
    source, target = (outputs[0].new_ones(others, dtype=torch.float32) for _ in range(2))
    return lambda: (target.copy_(source), [each.clone() for each in sources])
