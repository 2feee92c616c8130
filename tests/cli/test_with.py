"""A user's own function under `verify`, `bench` and `kinetrope.testing`."""

import json
import re
import shlex
import sys
from functools import partial
from pathlib import Path
from unittest import SkipTest

import pytest
import torch

import kinetrope.testing
from kinetrope import ops
from kinetrope.cli.display import duration
from kinetrope.runtime.offline.binary import compiling
from kinetrope.verify.cases import CASES, first_of_each_op
from kinetrope.verify.inspection import choose_target
from tests import formulas

EXAMPLE = (Path(__file__).parents[2] / "examples" / "rms_norm.py").read_text()
VERIFY = "verify", "adaln", "--dtype", "bfloat16", "--device", "cpu", "--with"
QWEN3 = next(case for case in kinetrope.testing.cases("adaln") if case.name == "qwen3")
PLAIN = """
import torch

def norm(x, norm, weight):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)

def wrong(x, norm, weight):
    return 1.03 * torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)

def no_eps(x, norm, weight):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 0)

def hides_nan(x, norm, weight):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6).nan_to_num()

def nothing(x):
    raise NotImplementedError
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr("kinetrope.bench.measure.ceilings", lambda *_: None)
    Path("mine.py").write_text(EXAMPLE)
    Path("plain.py").write_text(PLAIN)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize("name", ["mine:rms_norm", "./mine.py:rms_norm"])
def test_the_example_passes_in_the_interpreter(cli, name):
    ran = cli(*VERIFY, name, "--json")
    rows = [row for row in json.loads(ran.out)["checks"] if not row["absent"] and row["input"] == "usual"]
    assert ran.status == 0
    assert [(row["id"], row["kernels"], row["ran_on"], row["passed"]) for row in rows] == [
        (f"adaln:{model}", ["rms_kernel"], "interpreter", True) for model in ("llada2", "qwen3")
    ]
    assert "gives no gradient, in adaln:llada2, adaln:qwen3" in cli(*VERIFY, name).out


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("x + place, mask=inside, other=0.0", "x + place", 12, "reads an element outside every argument, at x + "),
        ("mask=inside), mask=inside)", "mask=inside))", 14, "writes an element that another program writes"),
        ("out + place", "out + column", 14, "writes an element that another program writes, at out + 0"),
    ],
    ids=["load", "store", "race"],
)
def test_a_bad_access_is_caught_with_its_line(cli, old, new, line, message):
    Path("mine.py").write_text(EXAMPLE.replace(old, new))
    ran = cli(*VERIFY, "mine.py:rms_norm", "--shapes", "qwen3")
    assert ran.status == 1 and f"mine.py, line {line}: " in ran.out and message in ran.out


def test_autotuning_and_grids_of_several_axes(cli):
    tuned = "@triton.autotune([triton.Config({'BLOCK': 8192}, num_warps=8)], ['width'])\n@triton.jit"
    source = EXAMPLE.replace("@triton.jit", tuned).replace(", triton.next_power_of_2(width))", ")")
    source = source.replace("(x.numel() // width,)", "lambda meta: (x.shape[1], x.shape[0])")
    Path("mine.py").write_text(
        source.replace("tl.program_id(0)", "(tl.program_id(1) * tl.num_programs(0) + tl.program_id(0))")
    )
    assert cli(*VERIFY, "mine.py:rms_norm", "--shapes", "qwen3").status == 0


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 1.1 * grad)


def needs_a_gpu(x, **options):
    raise AssertionError  # assert x.is_cuda


def drifting(x, **options):
    return formulas.adaln(x, **options) * (1 + 2e-7 * torch.randn(x.shape))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, **options: formulas.adaln(x, **options, eps=1e-3), "forward: its error is"),
        (lambda x, **options: formulas.adaln(WrongGradient.apply(x), **options), "backward: its error is"),
        (lambda x, **options: x.copy_(formulas.adaln(x, **options)), "changed its input x"),
        (drifting, "gave different results"),
        (lambda x, **options: None, "returned NoneType"),
        (lambda x, **options: (x, x), "must have 1 tensors, got 2"),
        (lambda x, **options: formulas.adaln(x, **options).double(), "returned torch.float64 .* returns torch.float32"),
        (needs_a_gpu, "AssertionError: .*is_cuda"),
        (lambda x, **options: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_check_names_the_fault(function, message):
    with pytest.raises(AssertionError, match=message):
        kinetrope.testing.check(function, QWEN3, torch.float32, "cpu")


class InPlaceGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: grad.mul_(2))


def test_a_function_may_have_other_defaults_and_reuse_its_gradient():
    def norm(x, weight, norm, eps=1e-3):
        return InPlaceGradient.apply(formulas.adaln(x, weight=weight, norm=norm, eps=eps) / 2)

    assert kinetrope.testing.check(norm, QWEN3, torch.float32, "cpu") is None


def test_check_turns_off_tf32_that_was_asked_for_by_backend(request):
    matmul, seen = torch.backends.cuda.matmul, set()
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"

    def norm(x, **options):
        seen.add(matmul.fp32_precision)
        return formulas.adaln(x, **options)

    kinetrope.testing.check(norm, QWEN3, torch.float32, "cpu")
    assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")


def test_check_skips_what_a_function_lacks():
    with pytest.raises(SkipTest, match="takes no norm, weight"):
        kinetrope.testing.check(lambda x: x, QWEN3)


@pytest.mark.parametrize("case", first_of_each_op(CASES), ids=str)
def test_every_op_can_be_stood_in_for(case):
    calls, op = [], ops.RingKV.append if case.op == "ring_append" else getattr(ops, case.op)
    kinetrope.testing.check(lambda *args, **kwargs: calls.append(0) or op(*args, **kwargs), case, torch.float32, "cpu")
    assert calls


def bench(cli, *functions, options=()):
    given = [word for name in functions for word in ("--with", name)]
    return cli("bench", "adaln", "--shapes", "llada2", "--device", "cpu", "--peers", "eager", *given, *options)


@pytest.mark.parametrize("options", [[], ["--backward"]])
def test_bench_makes_each_function_the_subject(cli, options):
    names = "plain.py:norm", "plain.py:wrong", "plain.py:hides_nan", "mine.py:rms_norm"
    ran = bench(cli, *names, options=["--out", "run.json", "--plot", "run.png", *options])
    right, wrong, hides_nan, triton = cases = json.loads(Path("run.json").read_text())["cases"]
    assert (ran.status, [case["function"] for case in cases]) == (1, list(names))
    assert "input 'usual'" in wrong["failure"] and "input 'nan'" in hides_nan["failure"]
    assert ran.out.count("FAILED") == 2
    assert ("gives no gradient" if options else "needs a GPU") in triton["absent"][names[3]]
    ours, theirs = (right["timings"][name]["median_us"] for name in ("kinetrope", names[0]))
    (row,) = (line for line in ran.out.splitlines() if line.startswith(names[0]))
    assert duration(theirs) in row and row.split()[-1] == f"{ours / theirs:.2f}×"
    if options:  # the result and the input's gradient, at the least
        assert all(timing["peak_bytes"] >= 2 * 32 * 2048 * 4 for timing in right["timings"].values())


def test_bench_says_when_it_timed_nothing_and_can_leave_out_hard_inputs(cli):
    assert bench(cli, "plain.py:nothing").status == 2
    assert bench(cli, "plain.py:hides_nan", options=["--inputs", "usual", "--out", "run.json"]).status == 0
    Path("plain.py").write_text(PLAIN.replace(".nan_to_num()", " * 2"))
    assert bench(cli, "plain.py:hides_nan", options=["--inputs", "usual", "--out", "run.json", "--resume"]).status == 1


def test_a_compiled_function_stays_compiled_however_many_inputs_it_meets():
    def norm(x, norm, weight):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, 1e-6)

    compiled = torch.compile(norm, fullgraph=True, dynamic=False, backend="eager")
    assert kinetrope.testing.check(compiled, QWEN3, torch.float32, "cpu") is None


def test_compare_judges_the_function_and_not_ours(cli):
    assert (
        cli(
            "bench",
            "adaln",
            "--shapes",
            "llada2,navit",
            "--device",
            "cpu",
            "--with",
            "plain.py:norm",
            "--out",
            "old.json",
        ).status
        == 0
    )
    old = json.loads(Path("old.json").read_text())

    def compared(slowed, name="plain.py:norm", old_path="old.json"):
        new = json.loads(json.dumps(old))
        timings = new["cases"][1]["timings"]
        timings[slowed] = {key: x and x + 2e5 if key.endswith("_us") else x for key, x in timings[slowed].items()}
        Path("new.json").write_text(json.dumps(new).replace("plain.py:norm", name))
        ran = cli("compare", old_path, "new.json")
        return ran.status, [line.split()[-1] for line in ran.out.splitlines() if "adaln" in line]

    assert compared("plain.py:norm") == compared("plain.py:norm", "renamed.py:norm") == (1, ["absent", "SLOWER"])
    assert compared("kinetrope") == (0, ["absent", "same"])
    Path("as_a_peer.json").write_text(json.dumps(old | {"cases": [case | {"function": None} for case in old["cases"]]}))
    assert compared("kinetrope", old_path="as_a_peer.json") == (0, ["absent", "same"])


@pytest.mark.parametrize(
    "arguments", [("ring_append", "waypoint/int8"), ("ring_attention", "self-forcing/moved-sinks", "--backward")]
)
@pytest.mark.slow
def test_bench_takes_a_right_function_with_state_or_a_derived_argument(cli, arguments):
    Path("same.py").write_text("from kinetrope.ops import RingKV, ring_attention\nring_append = RingKV.append")
    op, *others = arguments
    ran = cli("bench", op, "--shapes", *others, "--with", f"same.py:{op}", "--device", "cpu", "--json")
    assert ran.status == 0 and f"same.py:{op}" in json.loads(ran.out)["cases"][0]["timings"]


@pytest.mark.parametrize(
    "chosen", [["--shapes", "qwen3"], ["--shapes", "qwen3", "--set", "width=96"], ["--cases", "my calls.json"]]
)
def test_a_failure_names_its_input_and_prints_a_command_that_repeats_it(cli, chosen):
    with kinetrope.record() as calls:
        ops.adaln(torch.randn(4, 8))
        ops.adaln(torch.randn(2, 4, 64), norm="rms", weight=torch.ones(64))
    calls.save("my calls.json")
    ran = cli(*VERIFY, "plain.py:no_eps", *chosen)
    lines = ran.out.splitlines()
    failure = next(number for number, line in enumerate(lines) if "on the input 'tiny'" in line)
    again = cli(*shlex.split(lines[failure + 1])[1:])
    assert (ran.status, again.status) == (1, 1)
    assert lines[failure] in again.out and "1 of 1 checks FAILED" in again.out


@pytest.mark.parametrize(("other", "status", "words"), [("norm", 2, "within their limits"), ("wrong", 1, "FAILED")])
def test_a_function_that_is_always_absent_leaves_the_others_results(cli, other, status, words):
    ran = cli(*VERIFY, "plain.py:nothing", "--with", f"plain.py:{other}", "--shapes", "qwen3")
    assert ran.status == status and words in ran.out and "Not checked: plain.py:nothing" in ran.out


@pytest.mark.parametrize(
    ("new", "words"),
    [
        ("for _ in range(width // width):\n        row = row.to(tl.float64)\n    row *=", "row"),
        ("row += 0 * WHEN\n    row *=", "WHEN"),
    ],
    ids=["a loop changes a type", "a plain global"],
)
def test_a_kernel_that_only_the_interpreter_accepts_fails(cli, new, words):
    Path("mine.py").write_text(EXAMPLE.replace("row *=", new) + "\nWHEN = 1\n")
    for command in ("verify", "inspect"):
        ran = cli(command, "adaln", "--dtype", "bf16", "--with", "mine.py:rms_norm", "--shapes", "qwen3")
        assert ran.status == 1 and re.search(f"Triton cannot compile it: .*{words}", ran.out)


@pytest.mark.parametrize(
    ("imports", "root"),
    [
        ("from triton.language.extra import libdevice", "libdevice.rsqrt"),
        ("from triton.language.extra.libdevice import rsqrt", "rsqrt"),
        ("", "tl.extra.cuda.libdevice.rsqrt"),
        (
            "from triton.language.extra.libdevice import pow\n@triton.jit\ndef f(x):\n    return pow(x, -0.5)",
            "f",
        ),
    ],
)
def test_libdevice_is_interpreted(cli, imports, root):
    source = EXAMPLE.replace("tl.rsqrt", root).replace("as tl\n", f"as tl\n{imports}\n")
    Path("mine.py").write_text(source)
    ran = cli(*VERIFY, "mine.py:rms_norm", "--shapes", "llada2", "--inputs", "usual,tiny")
    assert ran.status == 0 and "All 2 checks" in ran.out


@pytest.mark.parametrize("arch", ["sm_86", "gfx942"])
def test_inspect_reports_the_users_kernel(cli, arch):
    report = json.loads(cli("inspect", "adaln", "--with", "mine.py:rms_norm", "--arch", arch, "--json").out)
    assert (report["arch"], [case["id"] for case in report["cases"]]) == (arch, ["adaln:llada2", "adaln:qwen3"])
    (launch,), moved = report["cases"][1]["launches"], report["cases"][1]["bytes"]
    assert (launch["kernel"], launch["programs"], moved["distinct"]) == ("rms_kernel", 4096, moved["least"])
    assert launch["registers"] > 0 and any("adaln:flux" in note for note in report["notes"])


def test_sm_86_is_compiled_as_itself():
    with kinetrope.backend("triton"), compiling(choose_target("86")) as compiled:
        ops.adaln(torch.empty(4, 64, device="meta"))
    assert ".target sm_86" in compiled[0].binary.asm["ptx"]


@pytest.mark.gpu
def test_the_example_passes_and_is_timed_on_a_gpu(cli):
    assert cli("verify", "adaln", "--shapes", "qwen3", "--dtype", "bf16", "--with", "mine.py:rms_norm").status == 0
    ran = cli("bench", "adaln", "--shapes", "llada2", "--with", "mine.py:rms_norm", "--json")
    assert "mine.py:rms_norm" in json.loads(ran.out)["cases"][0]["timings"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["adaln", "--with", "mine"], "MODULE:FUNCTION"),
        (["adaln", "--with", "absent:f"], "cannot import absent: ModuleNotFoundError"),
        (["adaln", "--with", "absent.py:f"], "cannot import absent.py: FileNotFoundError"),
        (["adaln", "--with", "broken.py:f"], "cannot import broken.py: SyntaxError"),
        (["adaln", "--with", "mine:f"], "mine has no function f"),
        (["--with", "mine:rms_norm"], "the one op"),
        (["adaln", "--shapes", "flux", "--with", "mine:rms_norm"], "nothing was checked"),
    ],
)
def test_bad_input_is_one_line(cli, arguments, message):
    Path("broken.py").write_text("def f(:")
    ran = cli("verify", *arguments)
    assert (ran.status, ran.err.count("\n")) == (2, 1) and message in ran.err
