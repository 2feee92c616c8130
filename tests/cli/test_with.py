"""A user's own function under `verify`, `bench` and `kinetrope.testing`."""

import json
import sys
from functools import partial
from pathlib import Path
from unittest import SkipTest

import pytest
import torch

import kinetrope.testing
from kinetrope import ops
from kinetrope.verify.cases import CASES, first_of_each_op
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
    rows = [row for row in json.loads(ran.out)["checks"] if not row["absent"]]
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


@pytest.mark.parametrize("options", [[], ["--backward"]])
def test_bench_lists_functions_as_peers(cli, options):
    names = "plain.py:norm", "plain.py:wrong", "mine.py:rms_norm"
    given = [word for name in names for word in ("--with", name)]
    ran = cli(
        "bench",
        "adaln",
        "--shapes",
        "llada2",
        "--device",
        "cpu",
        "--out",
        "run.json",
        "--plot",
        "run.png",
        *given,
        *options,
    )
    (case,) = json.loads(Path("run.json").read_text())["cases"]
    assert ran.status == 0 and names[0] in case["timings"] and names[0] in ran.out
    assert "wrong result" in case["absent"][names[1]] and "needs a GPU" in case["absent"][names[2]]
    if options:  # the result and the input's gradient, at the least
        assert all(
            case["timings"][name]["peak_bytes"] >= 2 * 32 * 2048 * 4 for name in ("kinetrope", "eager", names[0])
        )


@pytest.mark.gpu
def test_the_example_passes_and_is_timed_on_a_gpu(cli):
    assert cli("verify", "adaln", "--with", "mine.py:rms_norm").status == 0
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
