from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from kinetrope.bench.measure import measure
from kinetrope.bench.models import MODEL_CASES
from kinetrope.bench.models.waypoint import Past, PlainWaypoint, WaypointStep
from kinetrope.bench.peers import EAGER
from kinetrope.bench.results import OURS
from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.pipelines.waypoint.pipeline import Pipeline
from kinetrope.verify.problem import Filler

CPU = torch.device("cpu")
CASES = {case.name: case for case in MODEL_CASES}
TWO_WORLDS = CASES["waypoint/720p-2-worlds"]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_same_step(got, expected):
    """Within what the golden vectors allow in float32."""
    assert_close(got[0], expected[0], atol=1e-4, rtol=0)
    assert_close(got[1], expected[1], atol=1, rtol=0)
    assert (got[1] != expected[1]).float().mean() <= 1e-3


@pytest.mark.parametrize("exact", [False, True])
def test_baseline_equals_ours_from_the_first_frame_through_every_wrap(exact):
    sizes = {"n_layers": 4, "d_model": 128, "n_heads": 4, "n_kv_heads": 2, "height": 2, "width": 3, "base_fps": 30}
    config = WaypointConfig(**sizes, local_window=3, global_window=4, global_pinned_dilation=2, exact_constants=exact)
    model, taehv = Waypoint(config), TAEHV(width=4)
    ours, plain = Pipeline(model, taehv, 2, (45, 80), None), PlainWaypoint(model, taehv, (45, 80))
    histories = [torch.zeros_like(layer[:2]).permute(0, 3, 1, 2) for layer in ours.histories.decoder.layers]
    past = Past(0, [(torch.zeros(2, 2, 0, 32),) * 2] * 4, histories)
    for _ in range(9):
        inputs = torch.randn(2, 259), torch.randn(2, *config.latent_shape)
        *expected, past = plain.step(past, *inputs)
        assert_same_step(ours.step(torch.arange(2), *inputs), expected)


def test_case_is_repeatable_and_equals_its_baseline():
    problem = TWO_WORLDS.small.build(Filler(CPU, torch.float32))
    first, expected = problem.op(*problem.inputs), problem.formula(*problem.inputs)
    assert_same_step(first, expected)
    assert_close(problem.op(*problem.inputs), first, atol=0, rtol=0)
    assert_close(problem.formula(*problem.inputs), expected, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["eager", pytest.param("inductor", marks=pytest.mark.thorough)])
def test_compiled_baseline_equals_ours(compiler, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    problem = TWO_WORLDS.small.build(Filler(CPU, torch.float32))
    assert_same_step(problem.peers["compile"]()(*problem.inputs), problem.op(*problem.inputs))


def test_real_case_reads_no_tensor_and_counts_the_models_work():
    # Reading a meta tensor raises, as reading a GPU's does in a capture.
    problem = CASES["waypoint/720p"].real.build(Filler(torch.device("meta"), torch.bfloat16))
    assert problem.formula(*problem.inputs)[1].shape == (1, 4, 720, 1280, 3)
    assert round(problem.flops / 1e12, 1) == 10.4 and round(problem.least_bytes / 1e9) == 16
    small = TWO_WORLDS.small.build(Filler(torch.device("meta"), torch.bfloat16))
    assert small.op(*small.inputs)[1].shape == (2, 4, 45, 80, 3)


def test_cases_share_one_set_of_weights(monkeypatch):
    addresses = []
    monkeypatch.setattr(
        "kinetrope.bench.models.waypoint.PlainWaypoint",
        lambda model, taehv, size: addresses.append([*(p.data_ptr() for p in model.parameters()), taehv]),
    )
    for workload in (TWO_WORLDS.small, replace(TWO_WORLDS.small, width=1, worlds=1)):
        workload.build(Filler(CPU, torch.float32))
    assert addresses[0] == addresses[1]


def test_measuring_tolerates_rounding_in_frames_but_not_another_picture(monkeypatch):
    case, build = replace(TWO_WORLDS, medium=TWO_WORLDS.small), WaypointStep.build

    def measured(change):
        def changed(self, fill):
            problem = build(self, fill)
            latents, frames = problem.op(*problem.inputs)
            return replace(problem, op=lambda *_: (latents, frames), formula=lambda *_: (latents, change(frames)))

        monkeypatch.setattr(WaypointStep, "build", changed)
        return measure(case, torch.float32, CPU, [EAGER])

    assert set(measured(lambda frames: frames.clamp(min=1) - 1).timings) == {OURS, EAGER}
    assert "not ours" in measured(lambda frames: frames // 2).failure


@pytest.mark.gpu
def test_every_contender_is_captured_and_agrees():
    case = replace(TWO_WORLDS, real=replace(TWO_WORLDS.real, layers=4))
    result = measure(case, torch.bfloat16, torch.device("cuda", 0), [EAGER, "compile"])
    assert (result.failure, set(result.timings)) == (None, {OURS, EAGER, "compile"})
