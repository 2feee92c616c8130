"""Which routes `bench` times beside the one that `auto` takes."""

from dataclasses import replace

import pytest
import torch

from kinetrope import ops
from kinetrope.bench.measure import measure
from kinetrope.runtime.context import targeting
from kinetrope.verify.cases import select
from kinetrope.verify.problem import Problem
from kinetrope.verify.survey import other_routes, survey
from tests.ops.support import H100


def others(*causal_blocks):
    def step(x):
        return [ops.attention(x, x, x, causal_block=block) for block in causal_blocks]

    x = torch.empty(1, 9, 2, 64, dtype=torch.bfloat16, device="meta")
    with targeting(H100):
        return other_routes(survey(Problem((x,), step, step, 0), run=True))


def test_a_route_is_a_peer_if_it_serves_every_call_that_could_take_it():
    assert others(None) == ["triton", "hopper"]
    assert others(None, 2) == ["triton", "sdpa"]


@pytest.mark.gpu
def test_auto_is_ours_and_each_other_route_is_a_peer():
    (case,) = select(["attention"], ["flux"])
    result = measure(replace(case, real=case.small), torch.bfloat16, torch.device("cuda", 0), ["routes"])
    assert (result.failure, result.route) == (None, "sdpa")
    assert "route:triton" in result.timings and "route:sdpa" not in result.timings
    assert ("route:hopper" in result.timings) == (torch.cuda.get_device_capability() == (9, 0))
