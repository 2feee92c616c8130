import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from kinetrope.bench import timing
from kinetrope.bench.measure import measure
from kinetrope.bench.models import MODEL_CASES
from kinetrope.bench.peers import EAGER
from kinetrope.bench.results import OURS, CaseResult, Ceilings, Results, Timing
from kinetrope.cli.kernels.bench_report import print_results
from kinetrope.verify.machine import describe
from kinetrope.verify.problem import Filler

CPU = torch.device("cpu")
(CASE,) = (case for case in MODEL_CASES if case.model == "navit")


@pytest.mark.slow
def test_the_stock_tower_does_the_same_work():
    pytest.importorskip("transformers", minversion="5.27")
    problem = CASE.small.build(Filler(CPU, torch.float32))
    stock = problem.peers[EAGER]()
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        with FlopCounterMode(display=False) as counted:
            expected = stock(*problem.inputs)
    assert_close(problem.op(*problem.inputs), expected, atol=1e-4, rtol=0)
    assert counted.get_total_flops() == pytest.approx(problem.flops, rel=1e-3)  # its rotary angles are a product too


@pytest.mark.parametrize("installed", [None, SimpleNamespace(__version__="5.23.0")])
def test_ours_is_timed_alone_without_a_recent_transformers(monkeypatch, installed):
    monkeypatch.setitem(sys.modules, "transformers", installed)
    monkeypatch.setattr("kinetrope.bench.measure.ceilings", lambda *_: None)
    captured = []
    monkeypatch.setattr(
        "kinetrope.bench.measure.stopwatch", lambda *given: captured.append(given[2]) or timing.stopwatch(*given)
    )
    result = measure(replace(CASE, medium=CASE.small), torch.float32, CPU, [EAGER])
    assert (result.failure, set(result.timings), set(captured)) == (None, {OURS}, {False})
    assert result.absent[EAGER] == "needs transformers 5.27 or later"


def test_without_a_graph_the_clock_waits_for_each_call(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("wait"))
    timing.stopwatch([lambda: events.append("call")], torch.device("cuda"), capturable=False).lap()
    assert events and events == ["call", "wait"] * (len(events) // 2)


def test_the_note_on_wall_time(capsys):
    timings = {OURS: Timing(100, 100, 100), EAGER: Timing(130, 130, 130)}
    results = Results(replace(describe(CPU), gpu=True))
    results.add(CaseResult(CASE.id, "bfloat16", "", ceilings=Ceilings(1, 1), timings=timings))
    print_results(results)
    assert "all its times are wall time" in capsys.readouterr().out


@pytest.mark.gpu
def test_both_are_timed_on_a_gpu():
    pytest.importorskip("transformers", minversion="5.27")
    result = measure(replace(CASE, real=CASE.medium), torch.bfloat16, torch.device("cuda", 0), [EAGER])
    assert (result.failure, set(result.timings)) == (None, {OURS, EAGER})
