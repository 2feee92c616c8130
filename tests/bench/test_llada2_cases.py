from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from kinetrope.bench.measure import measure
from kinetrope.bench.models import llada2
from kinetrope.bench.peers import EAGER
from kinetrope.bench.results import OURS
from kinetrope.models import LLaDA2Config
from kinetrope.pipelines import LLaDA2
from kinetrope.verify.cases import customise
from kinetrope.verify.problem import Filler

CPU = torch.device("cpu")
CASES = {case.id: case for case in llada2.cases()}
NARROW, PASS = CASES["generate:llada2/narrow"], CASES["pass:llada2/mini"]


@pytest.fixture
def rows(monkeypatch):
    """How many tokens each call of the model is given."""
    found, forward = [], LLaDA2.forward
    monkeypatch.setattr(LLaDA2, "forward", lambda m, ids, **kw: found.append(ids.shape[1]) or forward(m, ids, **kw))
    monkeypatch.setattr("kinetrope.bench.measure.ceilings", lambda *_: None)
    return found


@pytest.mark.slow
def test_each_side_generates_once_with_a_pass_for_every_token(rows):
    result = measure(replace(NARROW, medium=NARROW.small), torch.float32, CPU, [EAGER, "compile"])
    assert (result.failure, set(result.timings), set(result.absent)) == (None, {OURS, EAGER}, {"compile"})
    assert rows == [8] + [4, 4, 4, 4] + [8, 4, 4, 4] + [12] * 4 + [16] * 4


def test_a_single_run_is_still_checked(rows, monkeypatch):
    monkeypatch.setattr(llada2, "generate", lambda model, config, prompt: torch.tensor([1.0 + config.prefix_cache]))
    assert "not ours" in measure(replace(NARROW, medium=NARROW.small), torch.float32, CPU, [EAGER]).failure


def test_a_pass_repeats_and_equals_the_windows():
    problem = PASS.small.build(Filler(CPU, torch.float32))
    for _ in range(2):
        assert_close(problem.op(*problem.inputs), problem.formula(*problem.inputs))


def test_a_passs_flops():
    problem = replace(PASS.small, layers=1).build(Filler(CPU, torch.float32))  # the counter knows no grouped_mm
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counted:
        problem.op(*problem.inputs)
    # Under a counter the twin cannot read the clock, so it also attends to the ring's one empty block.
    empty_block = 4 * PASS.small.config.head_dim * PASS.small.block_length**2
    assert counted.get_total_flops() == problem.flops + empty_block


def test_active_weights_leave_out_idle_experts():
    model = LLaDA2(PASS.small.config)
    model.layers[1].mlp.gate.expert_bias[:8] = 10  # so that every token chooses these
    everything = sum(weight.nbytes for weight in model.parameters())
    unused = model.word_embeddings.weight.nbytes + 8 * model.offload.expert_param_bytes
    assert llada2.active_bytes(model, lambda: model(torch.arange(32)[None])) == everything - unused


def test_the_pass_is_minis():
    assert replace(PASS.real.config, routed_scaling_factor=2.5) == LLaDA2Config()


def test_a_cpu_can_be_asked_for_a_whole_run():
    case = CASES["generate:llada2/real-width"]
    assert not case.medium.whole
    assert customise(case, ["whole=true"]).medium == replace(case.real, layers=2)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [NARROW, PASS], ids=lambda case: case.id)
def test_both_are_timed_on_a_gpu(case):
    result = measure(replace(case, real=case.medium), torch.bfloat16, torch.device("cuda", 0), [EAGER])
    assert (result.failure, set(result.timings)) == (None, {OURS, EAGER})
