"""What a case's kernels compile to, and how many bytes they ask for. Neither needs a GPU."""

import re
from dataclasses import dataclass, replace

import torch

import kinetrope
from kinetrope.runtime import HOPPER, TARGETS, TRITON, Target, targeting
from kinetrope.runtime.offline.binary import Report, compiling, read
from kinetrope.runtime.offline.tracer import Traffic, tracing, tracing_others
from kinetrope.verify.accuracy import outputs_of
from kinetrope.verify.cases import Case
from kinetrope.verify.check import dtype_name
from kinetrope.verify.problem import Filler, Problem, UserFunction, Workload
from kinetrope.verify.survey import serves
from kinetrope.verify.user_functions import standing_in

_TARGETS = TARGETS | {"sm_86": replace(TARGETS["sm_89"], arch="sm_86", processors=82, has_fp8=False)}  # RTX 3090
_H100_SLOTS_PER_SECOND = 132 * 4 * 1.755e9  # SMs, the schedulers of each, and their clock
_H100_BYTES_PER_SECOND = 3e12


@dataclass(frozen=True)
class Bytes:
    least: int  # each input read once and each output written once
    requested: int  # by all programs; a repeat is likely to be served by a cache
    distinct: int  # which memory must supply or take in any case
    arguments: list[Traffic]


@dataclass(frozen=True)
class Inspection:
    id: str
    dtype: str
    launches: list[Report]
    traced_shape: str
    bytes: Bytes
    issue_share: float | None = None
    function: str | None = None  # a user's, which stood in the op's place


class _StoodIn(Workload):
    workload: Workload
    user: UserFunction

    def build(self, fill: Filler) -> Problem:
        return standing_in(self.workload.build(fill), self.workload.op, self.user.function, watched=False)


def choose_target(name: str) -> Target:
    spelled = re.sub(r"^(sm_?)?(\d+)a?$", r"sm_\2", name.strip().lower())
    if spelled not in _TARGETS:
        raise ValueError(f"unknown architecture {name!r}. The architectures are {', '.join(_TARGETS)}")
    return _TARGETS[spelled]


def inspect_case(case: Case, dtype: torch.dtype, target: Target, backward: bool) -> Inspection:
    real, small = (_StoodIn(each, case.user) if case.user else each for each in (case.real, case.small))
    problem, forward = real.build(Filler(torch.device("meta"), dtype)), compile_reports(real, dtype, target)
    if not forward:
        raise NotImplementedError("launches no Triton kernel")
    launches = forward + (compile_reports(real, dtype, target, backward=True) if backward else [])
    with targeting(target):
        if case.user is None and serves(HOPPER, problem):
            launches += compile_reports(real, dtype, target, route=HOPPER)
    traced, share = trace_bytes(small, dtype, target), issue_share(problem, forward, target)
    return Inspection(
        case.id, dtype_name(dtype), launches, case.small.shape, traced, share, case.user and case.user.name
    )


def issue_share(problem: Problem, reports: list[Report], target: Target) -> float | None:
    """The share of an H100's issue slots that a row kernel takes while its bytes move at 3 TB/s.

    Above about a half, instructions and not memory may set its speed. None for other kernels and architectures.
    """
    if target.name != "sm_90" or problem.flops or any(report.instructions is None for report in reports):
        return None
    issued = sum((report.instructions or 0) * report.warps * report.programs for report in reports)
    return issued / (_H100_SLOTS_PER_SECOND * problem.least_bytes / _H100_BYTES_PER_SECOND)


def compile_reports(
    workload: Workload, dtype: torch.dtype, target: Target, backward: bool = False, route: str = TRITON
) -> list[Report]:
    """One for each launch of the op or, with `backward`, of its backward kernels."""
    problem = workload.build(Filler(torch.device("meta"), dtype))
    if backward and not problem.backward_kernel:
        return []
    inputs = [x.detach().requires_grad_(backward) for x in problem.inputs]
    with kinetrope.backend(route), compiling(target) as compiled:
        outputs = outputs_of(problem.op(*inputs))
        if backward:
            compiled.clear()
            torch.autograd.grad(outputs, inputs, [torch.empty_like(output) for output in outputs])
    return [read(each) for each in compiled]


def trace_bytes(workload: Workload, dtype: torch.dtype, target: Target) -> Bytes:
    """Interpret the op with `target`'s tiles, counting every access."""
    problem = workload.build(Filler(torch.device("cpu"), dtype))
    with kinetrope.backend("triton"), targeting(target), tracing() as traffic, tracing_others() as others:
        problem.op(*problem.inputs)
    traffic += others
    requested = sum(each.read + each.written for each in traffic)
    distinct = sum(each.distinct_read + each.distinct_written for each in traffic)
    return Bytes(problem.least_bytes, requested, distinct, traffic)
