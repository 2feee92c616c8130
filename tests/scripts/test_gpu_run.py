"""`make gpu`, rehearsed on the CPU."""

import fnmatch
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from kinetrope.bench import results
from kinetrope.bench.isolation import JobLost, Worker
from kinetrope.bench.models import MODEL_CASES
from kinetrope.verify import machine
from kinetrope.verify.cases import CASES
from scripts import gpu_journal, gpu_run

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
    assert failures == [None, "its process died with status -11"]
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


@pytest.mark.parametrize("name", ["verify.json", "bench.json"])
def test_a_damaged_file_is_not_resumed(run, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ValueError, match=name):
        run(resume=True)


def test_results_of_other_code_are_not_resumed(run, monkeypatch):
    run()
    monkeypatch.setattr(machine, "_source_digest", lambda: "edited")
    with pytest.raises(ValueError, match=r"its source was .* and is now 'edited'"):
        run(resume=True)


def test_slow_checks_leave_time_for_timing_and_then_go_on(run, monkeypatch):
    check, rounds = gpu_run.Run.check, []

    def out_of_time_at_first(this, *arguments, **options):
        rounds.append(this.seconds_left())
        this.deadline = this.deadline if rounds[1:] else 0
        check(this, *arguments, **options)

    monkeypatch.setattr(gpu_run.Run, "check", out_of_time_at_first)
    status, jobs = run(seconds=10_000)
    assert (status, [name for name, _ in jobs]) == (0, ["measure"] * 2 + ["verify_case"] * 2)
    assert rounds[0] <= 5000 < rounds[1]


@pytest.mark.slow
@pytest.mark.parametrize("cores", [2, 12], ids=["one shard", "three"])
def test_a_test_that_kills_pytest_costs_only_itself_and_resuming_retries_what_failed(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    (tmp_path / "test_broken.py").write_text("import nothing_of_this_name")
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\npytestmark = pytest.mark.gpu\n"
        "def test_before(): open('runs', 'a').write('x')\n"
        "def test_crash(): os.path.exists('fixed') or os._exit(139)\n"
        "def test_after(): assert os.path.exists('fixed'), 'not yet'\n"
    )
    monkeypatch.setattr(gpu_run, "_ROOT", tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    def outcomes(**options):
        with pytest.raises(typer.Exit) as stopped:
            gpu_run.gpu_run(device="cpu", steps=["tests"], out=tmp_path / "out", **options)
        entries = gpu_journal.read(tmp_path / "out" / "tests.jsonl")
        return stopped.value.exit_code, {test.rpartition("_")[2]: entry["outcome"] for test, entry in entries.items()}

    assert outcomes() == (1, {"broken.py": "failed", "before": "passed", "crash": "failed", "after": "failed"})
    (tmp_path / "fixed").touch()
    (tmp_path / "test_broken.py").unlink()
    assert outcomes(resume=True) == (0, dict.fromkeys(("before", "crash", "after"), "passed"))
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.slow
def test_make_gpu_needs_no_install_and_no_other_package(tmp_path, monkeypatch):
    hidden = ("transformers", "diffusers", "av", "skimage", "scipy", "huggingface_hub", "msgspec")
    for name in hidden:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('hidden', name={name!r})")
    # An absent package has no pytest plug-in either, but a hidden one's is still registered.
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(f"-p no:{name}" for name in hidden))
    arguments = f"--out {tmp_path / 'out'} --steps tests,verify,bench --device cpu --peers eager"
    arguments += " --shapes llada2 --dtype bfloat16 rope ring_attention"
    ran = subprocess.run(
        ["make", "gpu", f"PYTHON={sys.executable}", f"ARGS={arguments}"],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "", "CI": ""},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "tests.jsonl",
        "verify.json",
        "bench.json",
        "bench.png",
    }
    assert "skipped" in (tmp_path / "out" / "tests.jsonl").read_text()
    assert len(results.load(tmp_path / "out" / "bench.json").timed) == 3


def test_a_pytest_that_cannot_start_is_a_failure(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no_such_plugin")
    with pytest.raises(typer.Exit) as stopped:
        gpu_run.gpu_run(device="cpu", steps=["tests"], out=tmp_path)
    assert stopped.value.exit_code == 1
    assert "no_such_plugin" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cases", "first"), [(CASES, "ring_attention:self-forcing"), (MODEL_CASES, "step:waypoint/720p")]
)
def test_the_most_telling_cases_come_first(cases, first):
    ordered = gpu_run.telling_first(cases)
    assert (ordered[0].id, len(ordered)) == (first, len(cases))


def test_each_telling_pattern_names_a_case():
    assert all(fnmatch.filter([case.id for case in (*CASES, *MODEL_CASES)], each) for each in gpu_run._TELLING)


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_each_test_is_in_one_shard_and_the_large_ones_in_the_first(shards):
    names = ["test_real_shapes[a]", "test_offsets_beyond_32_bits", *(f"test_other[{n}]" for n in range(30))]
    homes = [[n for n in range(shards) if gpu_journal.is_in(f"{n}/{shards}", name)] for name in names]
    assert homes[:2] == [[0], [0]] and {len(each) for each in homes} == {1}
    assert {each[0] for each in homes} == set(range(shards))
