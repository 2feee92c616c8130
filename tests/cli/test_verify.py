import json
import re
import subprocess
import sys
from functools import partial

import pytest
import torch

from kinetrope.runtime.offline import harness
from tests.ops.support import replacing

ON_CPU = ("--device", "cpu")


def test_it_prints_error_beside_allowance_and_where_it_ran(cli):
    ran = cli("verify", "rope", "--shapes", "navit", *ON_CPU)
    assert ran.status == 0
    assert "interpreter, not on a GPU" in ran.out
    rows = [line.split() for line in ran.out.splitlines() if line.startswith("rope")]
    assert [row[2:5] for row in rows] == [
        [dtype, *what]
        for dtype in ("float32", "float16", "bfloat16")
        for what in (("forward", "interpreter"), ("backward", "interpreter"), ("forward", "cpu"))
    ]
    assert all(0 < float(error) <= float(allowed) and verdict == "ok" for *_, error, allowed, verdict in rows)


def test_json_names_the_kernels_and_takes_names_as_people_type_them(cli):
    report = json.loads(
        cli("verify", "Ring-Append", "--shapes", "Waypoint", "--dtype", "BF16,fp16", "--json", *ON_CPU).out
    )
    usual = [row for row in report["checks"] if row["input"] == "usual"]
    assert report["passed"]
    assert [(row["dtype"], row["kernels"]) for row in usual if row["id"] == "ring_append:waypoint"] == [
        (dtype, kernels)
        for dtype in ("bfloat16", "float16")
        for kernels in (["ring_append_kernel", "ring_advance_kernel"], ["ring_append_streams"])
    ]


def skips_its_last_program(interpret):
    from dataclasses import replace

    return lambda launch, tensors: interpret(replace(launch, programs=launch.programs - 1), tensors)


def crashes(interpret):
    return lambda launch, tensors: 1 / 0


@pytest.mark.parametrize(("fault", "message"), [(skips_its_last_program, "NaN"), (crashes, "ZeroDivisionError")])
def test_a_faulty_kernel_fails_and_the_rest_still_run(cli, monkeypatch, fault, message):
    monkeypatch.setattr(harness, "interpret", fault(harness.interpret))
    arguments = ("verify", "adaln", "rope", "--shapes", "llada2", "--dtype", "float32", *ON_CPU)
    ran = cli(*arguments)
    assert ran.status == 1
    assert message in ran.out and "adaln:llada2" in ran.out and "rope:llada2" in ran.out
    assert json.loads(cli(*arguments, "--json").out)["passed"] is False


def test_a_right_answer_from_no_kernel_fails(cli):
    with replacing("pixel_shuffle", lambda op: lambda x, factor: torch.pixel_shuffle(x, factor)):
        ran = cli("verify", "pixel_shuffle", "--dtype", "float32", *ON_CPU)
    assert ran.status == 1
    assert "no kernel ran" in ran.out


def test_reading_an_unused_ring_slot_fails(cli):
    def one_frame_too_many(attend, q, k, v, ring, **options):
        ring.clock.add_(1)
        return attend(q, k, v, ring, **options)

    with replacing("ring_attention", lambda op: partial(one_frame_too_many, op)):
        ran = cli("verify", "ring_attention", "--shapes", "waypoint/360p", "--dtype", "float32", *ON_CPU)
    assert ran.status == 1
    assert "NaN" in ran.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("verify", "ropes"), "unknown op 'ropes'. Did you mean rope?"),
        (("verify", "--shapes", "wayponit"), "Did you mean waypoint?"),
        (
            ("verify", "ring_append", "--shapes", "navit"),
            "navit has no case for ring_append; these do: waypoint, dreamzero",
        ),
        (("verify", "rope", "--inputs", "stride"), "unknown input 'stride'. Did you mean strided?"),
        (("verify", "--dtype", "float64"), "unknown dtype 'float64'"),
        (("verify", "--device", "cuda:99"), "there is no device 'cuda:99'"),
        (("verify", "--real", *ON_CPU), "--real needs a GPU"),
        (("verify", "--json", "out.json"), "--json takes no file name"),
        (("inspect", "--arch", "sm_75"), "unknown architecture 'sm_75'"),
        (("tune", *ON_CPU), "needs a GPU"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    ran = cli(*arguments)
    assert (ran.status, ran.out, ran.err.count("\n")) == (2, "", 1)
    assert message in ran.err


def test_help_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from kinetrope.cli import main; main(['--help'])"
    assert "verify" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_without_triton_the_cpu_kernels_are_checked_and_for_the_rest_verify_says_what_to_install():
    code = """
import sys; sys.modules["triton"] = None
from kinetrope.cli import main
for command in ("bench adaln", "verify adaln", "verify attention"):
    try: main([*command.split(), "--shapes", "llada2", "--device", "cpu"])
    except SystemExit as stop: print(command, "ended with", stop.code)
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "no Triton" in ran.stdout and re.findall("ended with (.)", ran.stdout) == ["0", "0", "2"]
    assert "pip install triton" in ran.stderr


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "bf16", "fp16"])
def test_the_whole_suite_passes(cli, dtype):
    assert cli("verify", "--dtype", dtype).status == 0
