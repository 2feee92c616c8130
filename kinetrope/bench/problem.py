"""A problem as it is timed: beside its peers, with its backward, or with a user's function among the peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch
from torch import Tensor

from kinetrope.bench import peers
from kinetrope.bench.peers import COMPILE, EAGER, SetUps
from kinetrope.verify.accuracy import Function, outputs_of
from kinetrope.verify.problem import Case, Filler, Problem, UserFunction, Workload, bytes_of
from kinetrope.verify.user_functions import standing_in

_PEER_MODULES = [import_module(f"{peers.__name__}.{each.name}") for each in iter_modules(peers.__path__)]


@dataclass(frozen=True)
class Benchmark(Problem):
    """A whole model's workload builds one itself."""

    peers: SetUps = field(default_factory=dict)
    forward: Problem | None = None  # if this one returns that one's gradients, which are then what is judged
    until_frames: Function | None = None  # the part of a world's step that comes before its frames are ready
    judged: bool = False  # against float64; a whole model need only agree with its eager peer
    once: bool = False  # it takes many seconds, so each implementation runs once, with no warming up


def benchmark_of(problem: Problem) -> Benchmark:
    """Unless it names others, its eager peer is its formula, and that is what is compiled."""
    if not isinstance(problem, Benchmark):
        op = problem.workload.op
        own = (getattr(module, op)(problem) for module in _PEER_MODULES if hasattr(module, op))
        problem = Benchmark(**vars(problem), peers=next(own, {}), judged=True)
    formula = problem.formula
    eager = problem.peers.get(EAGER, lambda: formula)
    usual: SetUps = {EAGER: eager, COMPILE: lambda: torch.compile(eager(), dynamic=False)}
    return replace(problem, peers={**usual, **problem.peers})


class Training(Workload):
    """Any op's forward and backward together, for `bench --backward`."""

    forward: Workload

    pattern = "{forward.shape}"

    def build(self, fill: Filler) -> Benchmark:
        problem, other = benchmark_of(self.forward.build(fill)), replace(fill, seed=fill.seed + 2**20)
        directions = [other.normal(*y.shape, dtype=y.dtype) for y in outputs_of(problem.op(*problem.inputs))]

        def gradients(function: Function, *inputs: Tensor) -> Sequence[Tensor]:
            with torch.enable_grad():
                leaves = [x.detach().requires_grad_() for x in inputs]
                return torch.autograd.grad(outputs_of(function(*leaves)), leaves, directions)

        def differentiated(set_up: Callable[[], Function]) -> Function:
            return partial(gradients, set_up())

        return Benchmark(
            problem.inputs,
            partial(gradients, problem.op),
            partial(gradients, problem.formula),
            # The backward reads the outputs' gradients and writes the inputs'. Each product needs two more.
            least_bytes=problem.least_bytes + bytes_of(*directions, *problem.inputs),
            flops=3 * problem.flops,
            forward=problem,
            peers={name: partial(differentiated, set_up) for name, set_up in problem.peers.items()},
            judged=True,
        )


class WithUserFunction(Workload):
    """The same workload, with a user's function among its peers."""

    user: UserFunction
    workload: Workload

    pattern = "{workload.shape}"

    def __repr__(self) -> str:
        return repr(self.workload)

    def build(self, fill: Filler) -> Benchmark:
        problem = benchmark_of(self.workload.build(fill))
        return replace(problem, peers={**problem.peers, self.user.name: partial(self._peer, problem)})

    def _peer(self, problem: Problem) -> Function:
        """Its arguments are laid out once, so that only the function is timed."""
        function, calls = self.user.function, []
        note = wraps(function)(lambda *args, **kwargs: calls.append((args, kwargs)))
        standing_in(problem, self.workload.op, note, watched=False).op(*problem.inputs)
        (args, kwargs), places = calls[0], {id(x): place for place, x in enumerate(problem.inputs)}

        def peer(*inputs: Tensor) -> Any:
            if inputs[0] is problem.inputs[0]:
                return function(*args, **kwargs)
            swapped = [inputs[places[id(x)]] if id(x) in places else x for x in (*args, *kwargs.values())]
            return function(*swapped[: len(args)], **dict(zip(kwargs, swapped[len(args) :], strict=True)))

        return peer


def with_backward(cases: Sequence[Case]) -> list[Case]:
    """Those of the cases whose ops have backward kernels."""
    nothing = Filler(torch.device("meta"), torch.float32)
    found = [case for case in cases if case.small.build(nothing).backward_kernel]
    if not found:
        raise ValueError(f"{', '.join(dict.fromkeys(case.op for case in cases))} has no backward kernel to time")
    return [replace(case.with_workloads(Training), name=f"{case.name}+backward") for case in found]


def with_user_function(case: Case) -> Case:
    return case if case.user is None else case.with_workloads(partial(WithUserFunction, case.user))
