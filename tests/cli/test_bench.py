import json
import re
from pathlib import Path

import pytest
import torch
from PIL import Image

from kinetrope.bench import measure, results
from kinetrope.bench.peers import PEERS
from kinetrope.verify.machine import describe
from tests.ops.support import replacing

SMALL = ("bench", "adaln", "rope", "--shapes", "llada2", "--device", "cpu")


def test_on_a_cpu_it_says_that_it_times_a_cpu_and_who_is_absent(cli):
    ran = cli(*SMALL)
    assert ran.status == 0
    assert "timing the CPU's routes, on smaller shapes" in ran.out
    assert "GB/s" in ran.out and "torch 2." in ran.out
    assert "Absent from 2 cases: liger, needs a GPU." in ran.out


def test_the_interpreter_is_never_timed(cli, monkeypatch):
    import kinetrope
    from kinetrope.runtime.launch import recording

    with kinetrope.backend("triton"), recording() as launches:
        assert cli(*SMALL).status == 0
    assert {launch.name for launch in launches} == {"rope_tokens", "adaln_rows"}


def test_json_file_and_plot(cli, tmp_path):
    ran = cli(*SMALL, "--json", "--out", tmp_path / "run.json", "--plot", tmp_path / "run.PNG")
    assert json.loads(ran.out) == json.loads((tmp_path / "run.json").read_text())
    saved = results.load(tmp_path / "run.json")
    assert [(case.id, set(case.timings)) for case in saved.cases] == [
        (name, {"kinetrope", "eager", "copy"}) for name in ("adaln:llada2", "rope:llada2")
    ]
    assert saved.cases[0].least_bytes == (2 * 32 * 2048 + 2048) * 4
    assert Image.open(tmp_path / "run.PNG").format == "PNG"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.PNG", "run.json"]


def test_an_interrupted_run_keeps_what_it_did_and_resumes(cli, tmp_path, monkeypatch):
    out, real, asked = tmp_path / "run.json", measure.measure, []

    def interrupted_once(case, *rest):
        asked.append(case.op)
        if len(asked) == 2:
            raise KeyboardInterrupt
        return real(case, *rest)

    monkeypatch.setattr(measure, "measure", interrupted_once)
    assert cli(*SMALL, "--out", out).status == 130
    first = results.load(out).cases
    assert cli(*SMALL, "--out", out, "--resume").status == 0
    assert asked == ["adaln", "rope", "rope"]
    assert results.load(out).cases[:1] == first


def test_a_wrong_op_is_not_timed_and_the_rest_are(cli):
    with replacing("adaln", lambda op: lambda x, **options: op(-x, **options)):
        ran = cli(*SMALL, "--json")
    wrong, right = json.loads(ran.out)["cases"]
    assert ran.status == 1
    assert wrong["failure"].startswith("wrong result") and not wrong["timings"]
    assert right["timings"]


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        (("rope", "--set", "tokens=7", "--set", "Head-Dim = 96", "--set", "norm=none"), "1×7×32+16×96"),
        (("attention", "--set", "kv_heads=20", "--set", "keys=9"), "1×512×40×128, 9 keys"),
        (("varlen_attention", "--set", "lengths=5, 0,9"), "14×4×96, 3 spans"),
        (("pixel_shuffle_downsample", "--shapes", "smolvlm", "--set", "grids=4x8,8×4"), "64×768, 2 images"),
    ],
)
def test_your_own_shapes(cli, arguments, shape):
    (case,) = json.loads(cli("bench", *arguments, "--device", "cpu", "--json").out)["cases"]
    assert (case["shape"], case["failure"]) == (shape, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--set", "tokens=4"), "--set needs an op"),
        (("rope", "--set", "length=4"), "rope:waypoint has tokens=512 heads=32"),
        (("rope", "--set", "tokens=4,096"), "tokens must be a whole number"),
        (("rope", "--set", "tokens=-1"), "tokens must be a whole number"),
        (("rope", "--set", "tokens=99999999999"), "from 1 to 1048576"),
        (("rope", "--set", "tokens=1000000", "--set", "batch=1000"), "the limit is 64"),
        (("rope", "--set", "interleaved=maybe"), "true or false"),
        (("attention", "--set", "head_dim=100"), "multiple of 8"),
        (("pixel_shuffle_downsample", "--set", "grids=3x3"), "3x3"),
        (("--peers", "xformers"), "unknown peer 'xformers'"),
        (("--resume",), "--resume needs --out"),
        (("--plot", "speed.txt"), "end its name in .png"),
        (("--out", "no/such/folder/run.json"), "is not a folder that you can write to"),
        (("--out", "."), "not an ordinary file"),
        (("--host", "--json"), "--host prints one table"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(cli, arguments, message):
    ran = cli("bench", *arguments)
    assert (ran.status, ran.out) == (2, "")
    assert message in ran.err


@pytest.mark.parametrize(("flags", "message"), [((), "already exists"), (("--resume",), "not valid JSON")])
def test_an_existing_file_is_not_lost(cli, tmp_path, flags, message):
    (tmp_path / "notes.json").write_text("mine")
    assert message in cli(*SMALL, "--out", tmp_path / "notes.json", *flags).err
    assert (tmp_path / "notes.json").read_text() == "mine"


@pytest.mark.parametrize("begun", [False, True])
def test_resuming_replaces_no_picture(cli, tmp_path, begun):
    (tmp_path / "mine.png").write_text("mine")
    if begun:
        results.Results(describe(torch.device("cpu"))).save(tmp_path / "run.json")
    ran = cli(*SMALL, "--out", tmp_path / "run.json", "--resume", "--plot", tmp_path / "mine.png")
    assert "mine.png already exists" in ran.err


@pytest.mark.parametrize(
    ("flags", "name", "during"),
    [(["--out"], "a.json", "adaln"), (["--resume", "--out"], "a.json", "rope"), (["--plot"], "a.png", "rope")],
)
def test_a_file_that_appears_meanwhile_is_replaced_only_with_force(cli, tmp_path, monkeypatch, flags, name, during):
    file, real = tmp_path / name, measure.measure

    def beside_another_program(case, *rest):
        if case.op == during:
            file.write_bytes(b"theirs")
        return real(case, *rest)

    monkeypatch.setattr(measure, "measure", beside_another_program)
    ran = cli(*SMALL, *flags, file)
    assert (ran.status, file.read_bytes(), list(tmp_path.iterdir())) == (2, b"theirs", [file]) and "--force" in ran.err
    file.unlink()
    assert cli(*SMALL, *flags, file, "--force").status == 0 and file.read_bytes() != b"theirs"


def test_resuming_times_a_function_that_the_file_lacks(cli, tmp_path):
    arguments = ("bench", "adaln", "--shapes", "llada2", "--device", "cpu", "--out", tmp_path / "run.json", "--resume")
    cli(*arguments)
    assert cli(*arguments, "--with", "kinetrope.ops:adaln").status == 0
    assert [case.subject for case in results.load(tmp_path / "run.json").timed] == ["kinetrope", "kinetrope.ops:adaln"]


def test_the_help_and_the_manual_name_every_peer(cli):
    printed = " ".join(cli("bench", "--help").out.split())
    manual = (Path(__file__).parents[2] / "docs/reference/command-line.md").read_text(encoding="utf-8")
    for name, peer in PEERS.items():
        assert f"{name}: {peer.description}" in printed and f"`{name}`" in manual


def test_host_time_needs_no_gpu(cli):
    ran = cli("bench", "adaln", "--shapes", "llada2", "--host")
    assert ran.status == 0
    assert "No kernel ran" in ran.out


@pytest.mark.slow
def test_inspect(cli):
    arguments = ("inspect", "ring_attention", "--shapes", "waypoint/360p", "--arch", "90")
    table = cli(*arguments)
    assert table.status == 0
    assert all(word in table.out for word in ("sm_90", "HGMMA", "attention_merge", "requested"))
    (case,) = json.loads(cli(*arguments, "--json").out)["cases"]
    assert [launch["programs"] for launch in case["launches"]] == [128, 1024] * 2
    assert [launch["kernel"] for launch in case["launches"][::2]] == ["attention_kernel", "attention_hopper_kernel"]
    clock_and_floor, split_results = 16, 2 * 36 * 65 * 4  # two splits of 36 rows, written and then read
    assert case["bytes"]["distinct"] == case["bytes"]["least"] + clock_and_floor + 2 * split_results


def test_the_summary_has_a_line_for_each_op(cli):
    lines = cli(*SMALL, "--summary").out.splitlines()
    assert len(lines) == 7
    assert [re.fullmatch(r"(\w+) +1 +\d+\.\d\d×", line)[1] for line in lines[-2:]] == ["adaln", "rope"]
    assert "GB/s" in cli(*SMALL, "--summary", "--long").out


BACKWARD = ("bench", "attention", "--shapes", "llada2", "--device", "cpu")


def test_forward_and_backward_are_timed_together_beside_the_peers(cli):
    (forward,), (both,) = (json.loads(cli(*BACKWARD, "--json", *flag).out)["cases"] for flag in ((), ("--backward",)))
    assert {"kinetrope", "eager", "sdpa-flash"} <= set(both["timings"])
    assert both["id"] == forward["id"] + "+backward"
    assert both["flops"] == 3 * forward["flops"]


def test_a_wrong_gradient_of_a_right_result_is_not_timed(cli):
    with replacing("attention", lambda op: lambda q, k, v, **options: op(q, 2 * k - k.detach(), v, **options)):
        assert cli(*BACKWARD).status == 0
        assert cli(*BACKWARD, "--backward").status == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("ring_append",), "ring_append has no backward kernel"), (("--models",), "does not go with --models")],
)
def test_backward_is_refused_where_there_is_none(cli, arguments, message):
    ran = cli("bench", *arguments, "--backward")
    assert ran.status == 2 and message in ran.err
