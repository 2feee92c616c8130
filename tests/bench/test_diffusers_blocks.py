"""The diffusers blocks of `bench --models`."""

import sys
from dataclasses import replace

import pytest
import torch

import kinetrope
from kinetrope.bench import measure
from kinetrope.bench.models import MODEL_CASES
from kinetrope.bench.peers import EAGER, OURS_COMPILED
from kinetrope.bench.results import OURS, Results
from kinetrope.cli.kernels.bench_report import print_results
from kinetrope.verify.machine import describe
from kinetrope.verify.problem import Filler

CPU = torch.device("cpu")
CASES = {case.name: case for case in MODEL_CASES if case.op == "block"}
WIDTHS = {"wan": 5120, "flux": 3072, "qwen-image": 3072, "h3": 5376}


@pytest.mark.parametrize("name", WIDTHS)
@torch.no_grad()
def test_only_the_patched_block_runs_the_kernels(name, launches):
    pytest.importorskip("diffusers")
    problem = CASES[name].small.build(Filler(CPU, torch.float32))
    expected = problem.formula(*problem.inputs)
    assert not launches
    torch.testing.assert_close(problem.op(*problem.inputs), expected)
    assert {launch.name for launch in launches} == {"adaln_kernel", "rope_kernel", "attention_kernel"}


@pytest.mark.parametrize("name", WIDTHS)
@torch.no_grad()
def test_the_real_block_reads_no_tensor_and_counts_its_work(name):
    pytest.importorskip("diffusers")
    problem = CASES[name].real.build(Filler(torch.device("meta"), torch.bfloat16))
    if name in ("flux", "qwen-image"):
        # Each stream has four C×C matrices in its attention and the equal of eight in its MLP.
        length, width = CASES[name].real.tokens + CASES[name].real.words, WIDTHS[name]
        assert problem.flops == pytest.approx(24 * length * width**2 + 4 * width * length**2, rel=1e-3)
    with kinetrope.backend("torch"):
        problem.op(*problem.inputs)
    assert problem.inputs[0].shape[-1] == WIDTHS[name]


@pytest.mark.parametrize("name", ["wan/int8", "flux/fp8"])
def test_a_block_in_8_bits_is_timed_beside_its_peers(name):
    pytest.importorskip("diffusers")
    case, peers = replace(CASES[name], medium=CASES[name].small), ("unquantised", "sdpa-cudnn", "sage", "torchao")
    result = measure.measure(case, torch.float32, CPU, peers)
    assert (result.failure, result.timings.keys()) == (None, {OURS, EAGER, "unquantised"})
    assert [result.absent[peer] for peer in peers[1:]] == ["needs a GPU"] * 3
    problem = case.small.build(Filler(CPU, torch.float32))
    with kinetrope.record() as calls, torch.no_grad():
        problem.op(*problem.inputs)
    assert {"quantized_linear", "attention"} <= {call["op"] for call in calls}
    assert all(call["arguments"]["quant"] == "int8" for call in calls if call["op"] == "attention")


@pytest.mark.slow
def test_both_blocks_are_timed_eager_and_compiled(monkeypatch):
    pytest.importorskip("diffusers")
    compile_, graphs = torch.compile, []

    def record(graph, example):
        graphs.append(graph.code)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=record, **options))
    result = measure.measure(replace(CASES["h3"], medium=CASES["h3"].small), torch.float32, CPU, measure.PEERS)
    assert (result.failure, result.absent) == (None, {})
    assert result.timings.keys() == {OURS, EAGER, "compile", OURS_COMPILED}
    assert ["index_select" in graph for graph in graphs] == [True, False]


def test_without_diffusers_a_block_is_left_out_with_the_reason(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    measure.warm(CASES["wan"], torch.float32, CPU, measure.PEERS)
    result = measure.measure(CASES["wan"], torch.float32, CPU, ())
    assert result.failure is None and not result.timings
    print_results(Results(describe(CPU), [result]))
    assert "Absent from block:wan: kinetrope, needs diffusers" in capsys.readouterr().out
