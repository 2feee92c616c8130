"""What holds for every command, and `info`."""

import json
from unittest import mock

import pytest
import torch

import kinetrope
from kinetrope import ops
from kinetrope.runtime import routes as _routes
from kinetrope.runtime.launch import recording


def test_version(cli):
    ran = cli("--version")
    assert (ran.status, ran.out) == (0, f"kinetrope {kinetrope.__version__}\n")


@pytest.mark.parametrize(
    ("name", "runs"), [("auto", "CPU kernel"), ("torch", "twin"), ("triton", "interpreted kernel")]
)
def test_info_says_what_would_run(cli, name, runs):
    with kinetrope.backend(name), recording() as launched:
        ops.adaln(torch.ones(1, 8))
        found = json.loads(cli("info", "--device", "cpu", "--json").out)
        table = cli("info", "--device", "cpu").out
    assert bool(launched) == ("kernel" in runs)
    routes = {route["op"]: route["runs"] for route in found["ops"]}
    assert routes["adaln"] == runs and routes["attention"] == ("torch's SDPA" if name == "auto" else runs)
    assert all(route["why"] in table and route["op"] in table for route in found["ops"])
    assert found["machine"]["torch"] == torch.__version__ and torch.__version__ in table


def run_with_fault(cli, fault):
    with mock.patch("kinetrope._checks.choose_device", side_effect=fault):
        return cli("info")


@pytest.mark.parametrize(
    "fault",
    [lambda _: torch.empty(2**60, dtype=torch.uint8), MemoryError, torch.OutOfMemoryError("CUDA out of memory.")],
)
def test_running_out_of_memory_is_one_line(cli, fault):
    ran = run_with_fault(cli, fault)
    assert ran.status == 2 and ran.err.startswith("kinetrope: out of memory") and ran.err.count("\n") == 1


def test_ctrl_c_is_one_line(cli):
    ran = run_with_fault(cli, KeyboardInterrupt)
    assert (ran.status, ran.err.strip()) == (130, "kinetrope: interrupted")


def test_a_fault_of_ours_keeps_its_traceback(cli):
    with pytest.raises(ZeroDivisionError):
        run_with_fault(cli, ZeroDivisionError)


def test_without_numba_info_says_how_to_get_it(cli, monkeypatch):
    monkeypatch.setattr("kinetrope.runtime.routes.find_spec", lambda name: None)
    monkeypatch.setattr(_routes, "numba_obstacle", _routes.numba_obstacle.__wrapped__)
    rope = json.loads(cli("info", "--device", "cpu", "--json").out)["ops"][0]
    assert rope["runs"] == "twin" and 'pip install ".[cpu]"' in rope["why"]
