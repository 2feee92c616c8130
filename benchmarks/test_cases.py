"""The cases of `kinetrope bench` under pytest-benchmark: `make pytest-benchmark`.

These are wall-clock times, host included. Without a GPU they are those of the PyTorch twins, on smaller shapes.
"""

import pytest
import torch

import kinetrope
from kinetrope._checks import choose_device
from kinetrope.bench.measure import workload_for
from kinetrope.bench.problem import benchmark_of
from kinetrope.verify.cases import CASES
from kinetrope.verify.check import check
from kinetrope.verify.problem import Filler

GPU = torch.cuda.is_available()


@pytest.mark.parametrize("implementation", ["kernel" if GPU else "twin", "eager"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.id)
def test_case(benchmark, case, implementation):
    device = choose_device(None)
    problem = benchmark_of(workload_for(case, device).build(Filler(device, torch.bfloat16 if GPU else torch.float32)))
    function = problem.peers["eager"]() if implementation == "eager" else problem.op

    def call():
        function(*problem.inputs)
        if GPU:
            torch.cuda.synchronize()

    benchmark.group = case.id
    with kinetrope.backend("triton" if GPU else "torch"), torch.no_grad():
        if implementation != "eager":
            assert check(problem).accuracy.passed
        benchmark.pedantic(call, rounds=100 if GPU else 7, warmup_rounds=2)
