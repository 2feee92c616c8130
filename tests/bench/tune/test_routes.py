"""`kinetrope tune --routes`. On a CPU the routes for dense attention are SDPA and the interpreted kernel."""

import json
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kinetrope.bench import tune
from kinetrope.bench.isolation import JobHung, JobLost, JobOutOfMemory, Worker
from kinetrope.cli import main
from kinetrope.runtime import tuning_file
from kinetrope.runtime.context import context, targeting
from kinetrope.runtime.offline import harness
from kinetrope.runtime.targets import TARGETS
from kinetrope.runtime.tuning_file import Ranking, Tuning
from kinetrope.verify.cases.attention import Dense
from kinetrope.verify.check import describe_failure
from kinetrope.verify.problem import Filler
from kinetrope.verify.survey import survey, why_rejected
from tests.ops.support import noting_routes

CARD, CPU = replace(TARGETS["sm_90"], gpu="Some Card"), torch.device("cpu")
KEY = "dense-attention/16-bit/16-few/few-keys"
SIZES = [f"--set={size}" for size in ("queries=5", "keys=7", "heads=1", "kv_heads=1", "head_dim=16")]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KINETROPE_TUNING", str(tmp_path))


@pytest.fixture
def tuned(monkeypatch, capsys):
    """Runs the command in this process, where a call takes `times[route]`. Returns the saved routes."""
    monkeypatch.setattr(tune, "target_of", lambda device: CARD)

    def run(times, *flags, status=0, lost=None, hosts=None):
        def in_process(worker, function, *arguments, seconds):
            run.jobs.append(function.__name__)
            if lost is not None and "triton" in arguments:
                raise lost
            try:
                with targeting(CARD):
                    return function(*arguments)
            except ArithmeticError as error:
                raise JobLost(describe_failure(error)) from None

        def stopwatch(calls, device):
            with noting_routes() as routes:
                calls[0]()
            return SimpleNamespace(lap=lambda: times[routes[0]], host_us=hosts and hosts[routes[0]], peak_bytes=None)

        run.jobs = []
        monkeypatch.setattr(Worker, "run", in_process)
        monkeypatch.setattr(tune, "stopwatch", stopwatch)
        with pytest.raises(SystemExit, match=f"^{status}$"):
            main(["tune", "attention", "--routes", "--device", "cpu", *SIZES, *flags])
        run.printed = capsys.readouterr().out
        return tuning_file.saved(CARD.gpu).routes

    return run


def test_the_routes_are_saved_fastest_first_for_inference_and_for_training(tuned):
    assert tuned({"sdpa": 3.0, "triton": 2.0}) == dict.fromkeys((KEY, f"{KEY}/training"), (("triton", "sdpa"), {}))
    assert "triton 1.50×, sdpa 1.00×" in tuned.printed
    assert "Absent: hopper, as it needs a GPU of sm_90" in tuned.printed
    assert json.loads(tuning_file.path_for(CARD.gpu).read_text())["tiles"] == {}


def test_a_gain_within_the_noise_keeps_the_default(tuned):
    assert tuned({"sdpa": 10.0, "triton": 9.9})[KEY].fastest_first == ("sdpa", "triton")


def test_what_is_saved_is_measured_again_only_when_forced_or_when_a_route_is_new(tuned):
    tuning_file.save(CARD.gpu, Tuning({"some kernel": {"warps": 2}}, {KEY: Ranking(("sdpa",), {})}))
    assert tuned({"sdpa": 3.0, "triton": 2.0})[KEY].fastest_first == ("triton", "sdpa")
    assert tuned({})[KEY].fastest_first == ("triton", "sdpa") and tuned.jobs == ["find_contests"]
    assert tuned({"sdpa": 1.0, "triton": 2.0}, "--force")[KEY].fastest_first == ("sdpa", "triton")
    assert tuning_file.saved(CARD.gpu).tiles == {"some kernel": {"warps": 2}}


def test_a_fast_route_that_is_wrong_only_in_a_corner_is_rejected(tuned, monkeypatch):
    interpret = harness.interpret

    def for_one_sample(launch, tensors):
        return len(launch.named(tensors)["q"]) > 1 or interpret(launch, tensors)

    monkeypatch.setattr(harness, "interpret", for_one_sample)
    found = tuned({"sdpa": 3.0, "triton": 1.0}, status=1)[KEY]
    assert found.fastest_first == ("sdpa",) and "a wrong result at 2×129" in found.rejected["triton"]
    assert "REJECTED: triton" in tuned.printed
    with targeting(CARD):
        calls = survey(Dense(300, 300, 1, 1, 64).build(Filler(CPU, torch.bfloat16)))
    assert "wrong result" in why_rejected("triton", calls) and why_rejected("sdpa", calls) is None


def test_a_route_that_hangs_is_not_tried_again(tuned, monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    found = tuned({"sdpa": 3.0}, status=1, lost=JobHung("no answer in 120 s"))
    assert all(each.fastest_first == ("sdpa",) and "no answer" in each.rejected["triton"] for each in found.values())
    assert tuned.jobs.count("verify_route") == 3


def test_in_decoding_the_hosts_time_counts_where_it_is_the_longer(tuned):
    times, hosts = {"sdpa": 3.0, "triton": 2.0}, {"sdpa": 1.0, "triton": 6.0}
    assert tuned(times, hosts=hosts)[KEY].fastest_first == ("sdpa", "triton")
    found = tuned(times, "--set=queries=129", hosts=hosts)
    assert found["dense-attention/16-bit/16-some/few-keys"].fastest_first == ("triton", "sdpa")


def test_past_a_deadline_nothing_is_tried_rejected_or_saved(tuned):
    tuned({"sdpa": 3.0, "triton": 2.0})
    before, tuned.jobs[:] = tuning_file.saved(CARD.gpu), []
    contests = tune.rank_routes([Dense(5, 7, 1, 1, 16)], CPU, CARD.gpu, force=True, deadline=0)
    assert [(each.unmeasured, each.rejected) for each in contests] == [("time ran out", {})] * 2
    assert (tuning_file.saved(CARD.gpu), tuned.jobs) == (before, ["find_contests"])


def test_a_lack_of_memory_rejects_no_route_and_saves_nothing(tuned):
    assert tuned({"sdpa": 3.0}, lost=JobOutOfMemory("OutOfMemoryError")) == {}
    assert f"Not measured: {KEY}" in tuned.printed


def test_info_says_when_it_has_not_been_run(tuned, monkeypatch, capsys):
    def asks_for_it():
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["info", "--device", "cpu"])
        return "kinetrope tune --routes" in capsys.readouterr().out

    assert not asks_for_it()
    monkeypatch.setattr("kinetrope.verify.survey.target_of", lambda device: CARD)
    assert asks_for_it()
    tuned({"sdpa": 3.0, "triton": 2.0})
    assert not asks_for_it()


class Hanging(Dense):
    def build(self, fill):
        problem = super().build(fill)
        return replace(problem, op=lambda *qkv: time.sleep(3600) if context.backend == "triton" else problem.op(*qkv))


@pytest.mark.slow
def test_a_real_hang_costs_only_its_route(monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    run = Worker.run

    def impatient(worker, function, *arguments, seconds):
        return run(worker, function, *arguments, seconds=2 if "triton" in arguments else seconds)

    monkeypatch.setattr(Worker, "run", impatient)
    contests = tune.rank_routes([Hanging(5, 7, 1, 1, 16)], CPU, CARD.gpu)
    assert [each.ranking.fastest_first for each in contests] == [("sdpa",)] * 2
    assert tuning_file.saved(CARD.gpu).routes[KEY].rejected == {"triton": "no answer in 2 s"}
