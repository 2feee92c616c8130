"""`make gpu`, rehearsed on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from kinetrope.bench import results
from kinetrope.bench.isolation import JobLost, Worker
from scripts import gpu_run

ROOT = Path(__file__).parents[2]
SELECTION = {"ops": ["rope", "adaln"], "shapes": ["llada2"], "dtypes": ["float32"], "device": "cpu"}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs it with the jobs in this process, and returns its exit status and the jobs that it ran."""
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")

    def run(crashing=None, **options):
        jobs = []

        def in_process(worker, function, case, *arguments, seconds):
            jobs.append((function.__name__, case.op))
            if case.op == crashing:
                raise JobLost("its process died with status -11")
            return function(case, *arguments)

        monkeypatch.setattr(Worker, "run", in_process)
        with pytest.raises(typer.Exit) as stopped:
            gpu_run.gpu_run(**SELECTION, steps=["verify,bench"], out=tmp_path, **options)
        return stopped.value.exit_code, jobs

    return run


def test_a_crash_is_recorded_the_rest_go_on_and_resuming_retries_only_it(run, tmp_path):
    assert run(crashing="rope")[0] == 1
    failures = [case.failure for case in results.load(tmp_path / "bench.json").cases]
    assert failures == ["its process died with status -11", None]
    status, jobs = run(resume=True)
    assert (status, sorted(jobs)) == (0, [("measure", "rope"), ("verify_case", "rope"), ("warm", "rope")])
    report = json.loads((tmp_path / "verify.json").read_text())
    assert report["passed"] and len(report["checks"]) == 4


def test_out_of_time_it_says_so_and_records_no_failure(run, capsys):
    assert run(seconds=0) == (3, [])
    assert "--resume" in capsys.readouterr().out


def test_earlier_results_are_not_replaced_unasked(run, tmp_path):
    (tmp_path / "bench.json").write_text("mine")
    with pytest.raises(ValueError, match="already exists"):
        run()


@pytest.mark.slow
def test_make_gpu_needs_no_install_and_no_other_package(tmp_path):
    hidden = ("transformers", "diffusers", "av", "skimage", "scipy", "huggingface_hub")
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({hidden}))")
    arguments = "--device cpu --shapes llada2 --dtype bfloat16 --peers eager rope ring_attention"
    ran = subprocess.run(
        ["make", "gpu", f"PYTHON={sys.executable}", f"OUT={tmp_path / 'out'}", f"ARGS={arguments}"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "CI": ""},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "tests.log",
        "verify.json",
        "bench.json",
        "bench.png",
    }
    assert "skipped" in (tmp_path / "out" / "tests.log").read_text()
    assert len(results.load(tmp_path / "out" / "bench.json").timed) == 3
