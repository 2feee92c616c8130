"""`kinetrope tune` from end to end, with the interpreter for a card and made-up times."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.bench import tune
from kinetrope.cli import main
from kinetrope.runtime.context import targeting
from kinetrope.runtime.launch import recording
from kinetrope.runtime.offline import harness
from kinetrope.runtime.targets import TARGETS
from kinetrope.verify.cases import CASES

CARD = replace(TARGETS["sm_90"], gpu="Some Card")
KEY = "adaln/16-bit/256-rms"


@pytest.fixture
def tuned(tmp_path, monkeypatch, capsys):
    """Runs the command where a launch takes `times[warps]`, and returns the saved tiles."""
    monkeypatch.setenv("KINETROPE_TUNING", str(tmp_path / "new folder"))
    monkeypatch.setattr(tune, "target_of", lambda device: CARD)

    def run(times, width=256):
        def stopwatch(calls, device):
            with recording() as launches:
                calls[0]()
            return SimpleNamespace(lap=lambda time=times[launches[0].warps]: time, host_us=None, peak_bytes=None)

        monkeypatch.setattr(tune, "stopwatch", stopwatch)
        with targeting(CARD), pytest.raises(SystemExit, match=r"^0$"):
            main(f"tune adaln --shapes llada2 --set width={width} --set tokens=2 --device cpu".split())
        return json.loads((tmp_path / "new folder" / "some-card.json").read_text())["tiles"]

    return run


def test_the_fastest_tile_is_saved_and_then_used(tuned):
    assert tuned({2: 9.0, 4: 10.0, 8: 5.0})[KEY]["warps"] == 8
    with kinetrope.backend("triton"), targeting(CARD), recording() as launches:
        ops.adaln(torch.randn(2, 256).half(), norm="rms")
    assert launches[0].warps == 8


def test_what_is_saved_is_not_swept_again(tuned):
    tuned({2: 9.0, 4: 10.0, 8: 5.0})
    assert tuned({})[KEY]["warps"] == 8


def test_a_gain_within_the_noise_keeps_the_built_in_tile(tuned):
    assert tuned({2: 9.9, 4: 10.0, 8: 11.0})[KEY] == {"warps": 4, "vectors": 4}


def test_a_tile_that_cannot_run_is_passed_over_and_earlier_winners_stay(tuned):
    tuned({2: 9.0, 4: 10.0, 8: 5.0})
    tiles = tuned({2: 9.0, 4: 10.0}, width=128)
    assert {key: tile["warps"] for key, tile in tiles.items()} == {KEY: 8, "adaln/16-bit/128-rms": 2}


def test_a_fast_but_wrong_tile_is_not_saved(tuned, monkeypatch):
    interpret = harness.interpret
    monkeypatch.setattr(harness, "interpret", lambda launch, tensors: launch.warps == 8 or interpret(launch, tensors))
    assert tuned({2: 9.0, 4: 10.0, 8: 5.0})[KEY]["warps"] == 2


def test_every_case_has_a_sweep():
    sweeps = tune.plan_sweeps([case.real for case in CASES], CARD)
    untiled = {case.real for case in CASES if case.op in ("route_experts", "weighted_sum")}
    assert {workload for sweep in sweeps for workload in sweep.workloads} == {case.real for case in CASES} - untiled
    assert all(len(sweep.tiles) > (3 if sweep.key.startswith("hopper") else 10) for sweep in sweeps)
    assert {"hopper-ring-attention/16-bit/64-many", "hopper-dense-attention/16-bit/128-many"} < {s.key for s in sweeps}
