import json
from pathlib import Path

import pytest

from kinetrope.bench import results
from kinetrope.bench.plot import plot
from kinetrope.cli.kernels.bench_report import print_results

SAMPLE = Path(__file__).parents[1] / "samples" / "bench-v1.json"


def edited(tmp_path, edit):
    content = json.loads(SAMPLE.read_text(encoding="utf-8"))
    edit(content)
    (tmp_path / "new.json").write_text(json.dumps(content))
    return tmp_path / "new.json"


def timed(factor, spread=0.0):
    def edit(content):
        timing = content["cases"][0]["timings"]["kinetrope"]
        median = timing["median_us"] * factor
        timing.update(median_us=median, low_us=median * (1 - spread / 2), high_us=median * (1 + spread / 2))

    return edit


def test_the_stored_format_opens_whole():
    stored = json.loads(SAMPLE.read_text(encoding="utf-8"))
    stored["cases"] = [
        dict.fromkeys(("parts", "route", "function")) | case for case in stored["cases"]
    ]  # which a file may omit
    assert json.loads(results.load(SAMPLE).to_json()) == stored


@pytest.mark.parametrize(
    ("edit", "status", "word"),
    [
        (timed(1.04), 0, "same"),
        (timed(1.3), 1, "SLOWER"),
        (timed(1.3, spread=0.4), 0, "same"),
        (timed(0.5), 0, "faster"),
        (lambda content: content["cases"][0].update(timings={}, failure="wrong result"), 1, "FAILS"),
        (lambda content: content["cases"].pop(), 0, "Only in"),
    ],
)
def test_only_a_slowdown_beyond_the_noise_or_a_failure_exits_non_zero(cli, tmp_path, edit, status, word):
    ran = cli("compare", SAMPLE, edited(tmp_path, edit))
    assert ran.status == status
    assert word in ran.out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_another_way_reads_the_same(tmp_path, encoding):
    text = json.dumps(json.loads(SAMPLE.read_bytes()), sort_keys=True, indent="\t", ensure_ascii=False)
    (tmp_path / "saved.json").write_text(text, encoding=encoding, newline="\r\n")
    assert results.load(tmp_path / "saved.json") == results.load(SAMPLE)


def test_a_file_may_leave_out_a_null(tmp_path):
    path = edited(tmp_path, lambda content: (content["machine"].pop("commit"), content["cases"][0].pop("failure")))
    found = results.load(path)
    assert (found.machine.commit, found.cases) == (None, results.load(SAMPLE).cases)


@pytest.mark.parametrize("gpu", [False, True])
def test_unknown_ops_peers_and_fields_open_print_and_plot(tmp_path, capsys, gpu):
    def from_a_later_release(content):
        content["machine"]["gpu"], case = gpu, content["cases"][0]
        case.update(id="new_op:new-model", dtype="bfloat16", absent={"other-peer": "not installed"}, new_field=1)
        case["timings"]["new-peer"] = case["timings"]["eager"]

    found = results.load(edited(tmp_path, from_a_later_release))
    print_results(found)
    plot(found, tmp_path / "run.png")
    plot(found, tmp_path / "run.svg", summary=True)
    assert "eager PyTorch: geometric mean" in (tmp_path / "run.svg").read_text(encoding="utf-8")
    assert "new_op" in capsys.readouterr().out and (tmp_path / "run.png").exists()


def test_names_from_a_file_are_printed_as_text(cli, tmp_path):
    path = edited(tmp_path, lambda content: content["cases"][0].update(id="[/bold]:[red]x"))
    assert "[red]x" in cli("compare", path, path).out


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(version=2), "format version 2"),
        (lambda content: content.update(format="kinetrope-verify"), "does not hold results"),
        (lambda content: content.pop("machine"), "machine is missing"),
        (lambda content: content["machine"].update(device="Another"), "different devices"),
        (lambda content: content.update(cases=[]), "no case with the same"),
        (timed(0), "cases[0].timings.kinetrope.median_us must be a positive number"),
        (timed(float("nan")), "must be a positive number"),
        (lambda content: content["cases"][1].update(flops="many"), "cases[1].flops is missing or of the wrong type"),
        (lambda content: content["cases"][1].pop("flops"), "cases[1].flops is missing"),
        (lambda content: content["cases"][1].pop("dtype"), "cases[1].dtype is missing"),
        (lambda content: content["cases"][0]["ceilings"].update(gb_per_s=True), "cases[0].ceilings.gb_per_s is"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_cause(cli, tmp_path, edit, message):
    ran = cli("compare", SAMPLE, edited(tmp_path, edit))
    assert ran.status == 2
    assert message in ran.err


def test_missing_truncated_and_huge_files(cli, tmp_path):
    assert "gone.json: No such file" in cli("compare", SAMPLE, tmp_path / "gone.json").err
    (tmp_path / "cut.json").write_bytes(SAMPLE.read_bytes()[:300])
    assert "cut.json is not valid JSON" in cli("compare", tmp_path / "cut.json", SAMPLE).err
    (tmp_path / "huge.json").write_bytes(bytes(results.LARGEST_FILE + 1))
    assert "larger than 16 MiB" in cli("compare", tmp_path / "huge.json", SAMPLE).err


def stored_with(path, **changes):
    """The sample, and one more case."""
    stored = json.loads(SAMPLE.read_text(encoding="utf-8"))
    stored["cases"].append(stored["cases"][0] | changes)
    path.write_text(json.dumps(stored))
    return path


def test_a_new_case_that_failed_is_reported(cli, tmp_path):
    ran = cli("compare", SAMPLE, stored_with(tmp_path / "new.json", id="rope:new", timings={}, failure="wrong result"))
    assert ran.status == 1 and "FAILED: rope:new" in ran.out


@pytest.mark.parametrize("options", [[], ["--markdown"]])
def test_names_stay_text(cli, tmp_path, options):
    name = "a|b `c` <img src=x> @all\n# \x1b[2J"
    old = stored_with(tmp_path / "old\x1b[31m.json", id=f"rope:{name}")
    for new in (old, SAMPLE):
        ran = cli("compare", old, new, *options)
        assert "\x1b" not in ran.out and "@all\\n# \\x1b[2J" in ran.out
        assert not options or all(line.startswith(("    ", "| ")) for line in ran.out.splitlines() if line)
    assert (
        not options
        or "| rope | `` a\\|b `c` <img src=x> @all\\n# \\x1b[2J `` |" in cli("compare", old, old, *options).out
    )
