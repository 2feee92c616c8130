from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from kinetrope.bench.measure import measure
from kinetrope.bench.models import MODEL_CASES
from kinetrope.bench.peers import EAGER, OURS_COMPILED
from kinetrope.bench.results import OURS
from kinetrope.models import CausalWanConfig
from kinetrope.verify.problem import Filler

CPU = torch.device("cpu")
(CASE,) = (case for case in MODEL_CASES if case.id == "block:dreamzero")
PEERS = [EAGER, "compile", OURS_COMPILED]


def test_the_real_case_has_the_published_sizes():
    assert CASE.real.config == CausalWanConfig(num_layers=1)
    assert CASE.real.shape == "1785×5120, 7945 keys"


def test_the_baseline_does_the_same_work(backend):
    problem = CASE.small.build(Filler(CPU, torch.float32))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counted:
        expected, cache = problem.formula(*problem.inputs)
    assert counted.get_total_flops() == problem.flops
    assert cache.shape[2] == CASE.small.config.window * CASE.small.config.frame_seqlen
    for _ in range(2):  # a timed call leaves nothing behind
        assert_close(problem.op(*problem.inputs), expected, atol=1e-4, rtol=0)


def test_both_are_timed_eager_and_compiled(monkeypatch):
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend="eager", **options))
    monkeypatch.setattr("kinetrope.bench.measure.ceilings", lambda *_: None)
    result = measure(replace(CASE, medium=CASE.small), torch.float32, CPU, PEERS)
    assert (result.failure, result.absent, set(result.timings)) == (None, {}, {OURS, *PEERS})


@pytest.mark.gpu
def test_the_ring_needs_less_memory_on_a_gpu():
    result = measure(replace(CASE, real=CASE.medium), torch.bfloat16, torch.device("cuda", 0), PEERS)
    assert (result.failure, set(result.timings)) == (None, {OURS, *PEERS})
    assert result.timings[OURS].peak_bytes < result.timings[EAGER].peak_bytes
