"""A peer that computes something else would make a speed-up meaningless."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kinetrope.bench import measure, peers
from kinetrope.bench.problem import benchmark_of
from kinetrope.verify.accuracy import compare, outputs_of
from kinetrope.verify.cases import CASES
from kinetrope.verify.problem import Filler
from tests import formulas
from tests.ops.compat import plain

CPU = torch.device("cpu")
BY_ID = {case.id: case for case in CASES}


def timed(workload, device=CPU):
    return benchmark_of(workload.build(Filler(device, torch.float32)))


def agrees(function, problem):
    return all(each.passed for each in compare(lambda *inputs: function(*inputs), problem.formula, problem.inputs))


@pytest.mark.parametrize("case", [case for case in CASES if case.op != "ring_append"], ids=lambda case: case.id)
def test_what_the_models_run_today_is_the_formula(case):
    problem = timed(case.small)
    eager = problem.peers["eager"]()
    if problem.without_8_bits and problem.checked:  # it quantises, and a value at a midpoint may go either way
        (*_, values, scales), (*_, ours, our_scales) = (outputs_of(f(*problem.inputs)) for f in (eager, problem.op))
        assert (values.float() == ours.float()).float().mean() > 0.999 and torch.allclose(scales, our_scales)
    elif problem.without_8_bits:  # beside 8 bits, the plain code is that without them
        others = [problem.peers[name]() for name in ("unquantised",) if name in problem.peers]
        assert all(
            agrees(lambda *_, run=run: run(*problem.inputs), problem.without_8_bits()) for run in (eager, *others)
        )
    else:
        assert agrees(problem.op if eager is problem.formula else eager, problem)


@pytest.mark.parametrize(
    "name", ["rope:navit", "varlen_attention:navit/full", "ring_attention:dreamzero", "attention:dreamzero/text"]
)
def test_flash_attn_is_called_by_its_documented_signatures(monkeypatch, name):
    library = SimpleNamespace(
        apply_rotary_emb=lambda x, cos, sin, interleaved=False: formulas.rotate(x, cos, sin, interleaved),
        flash_attn_func=plain.attention,
        flash_attn_varlen_func=lambda q, k, v, cu_q, cu_k, max_q, max_k: formulas.varlen_attention(
            q, k, v, cu_q, cu_seqlens_k=cu_k
        ),
    )
    monkeypatch.setattr(peers, "need_gpu", lambda x: None)
    workload = replace(BY_ID[name].small, batch=1) if name.startswith("rope") else BY_ID[name].small
    problem = timed(workload)
    for module in ("flash_attn", "flash_attn.layers.rotary"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(peers.Absent, match="not installed"):
        problem.peers["flash-attn"]()
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())  # as flash-attn-4 installs it
    with pytest.raises(peers.Absent, match=r"not installed|has no flash_attn_"):
        problem.peers["flash-attn"]()
    for module in ("flash_attn", "flash_attn.layers.rotary"):
        monkeypatch.setitem(sys.modules, module, library)
    assert agrees(problem.peers["flash-attn"](), problem)


def test_every_peer_of_a_case_is_in_the_table_with_a_marker_of_its_own():
    named = {name for case in CASES for name in timed(case.small, torch.device("meta")).peers}
    assert named <= set(peers.PEERS)
    assert len({peer.marker for peer in peers.PEERS.values()}) == len(peers.PEERS)


def test_grouped_mm_runs_only_where_torch_has_a_kernel():
    workload = BY_ID["grouped_linear:llada2/down"].small
    problem = timed(workload)
    assert agrees(problem.peers["grouped-mm"](), problem)
    with pytest.raises(peers.Absent, match="no kernel"):
        timed(replace(workload, inputs=7)).peers["grouped-mm"]()


def test_a_peer_that_disagrees_or_crashes_is_listed_and_not_timed(monkeypatch):
    wrong = {"liger": lambda: lambda x, weight: x, "flash-attn": lambda: 1 / 0}
    monkeypatch.setattr("kinetrope.bench.peers.ops.adaln", lambda *arguments: wrong)
    result = measure.measure(BY_ID["adaln:llada2"], torch.float32, CPU, wrong)
    assert set(result.timings) == {"kinetrope", "eager"}
    assert "its result is not ours" in result.absent["liger"]
    assert "ZeroDivisionError" in result.absent["flash-attn"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "rope:dreamzero",
        pytest.param("residual_adaln:h3", marks=pytest.mark.thorough),
        pytest.param("varlen_attention:navit/full", marks=pytest.mark.thorough),
        "ring_attention:llada2/4k",
        "ring_append:waypoint",
    ],
)
def test_compiled_peers_run_on_rotating_inputs_without_recompiling(monkeypatch, name):
    monkeypatch.setattr(measure, "input_sets", lambda least_bytes, device: 3)
    case = replace(BY_ID[name], medium=BY_ID[name].small)
    with torch._dynamo.config.patch(error_on_recompile=True):
        result = measure.measure(case, torch.float32, CPU, peers.PEERS)
    assert set(result.absent.values()) <= {"needs a GPU"}, result.absent
    assert "compile" in result.timings and ("flex" in result.timings) == ("attention" in name)
