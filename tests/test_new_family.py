"""The steps of "Adding an op" in the architecture page, on a copy of the package, with no file of it edited."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kinetrope
from kinetrope.verify.hard import LAYOUTS, USUAL, VALUES

FILES = {
    "kernels/negate/__init__.py": "",
    "kernels/negate/call.py": """
from dataclasses import dataclass
from torch import Tensor

@dataclass
class NegateCall:
    x: Tensor
""",
    "kernels/negate/forward.py": """
import triton
import triton.language as tl
from kinetrope.runtime.launch import allocator, filling, prepare

@triton.jit
def negate_kernel(x, out, stride, WIDTH: tl.constexpr):
    place = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + place, -tl.load(x + tl.program_id(0) * stride + tl.arange(0, WIDTH)).to(tl.float32))

def plan_negate(call):
    launch = prepare(negate_kernel, call.x.device, len(call.x), warps=1, stride=call.x.stride(0), WIDTH=call.x.shape[1])
    return filling(launch, call, allocator(call.x))
""",
    "ops/negate/__init__.py": "from kinetrope.ops.negate.op import negate\n__all__ = ['negate']",
    "ops/negate/formula.py": "def negate(x):\n    return -x",
    "ops/negate/op.py": """
from kinetrope.kernels.negate.call import NegateCall
from kinetrope.runtime.dispatch import Op, fresh_like
from kinetrope.runtime.dispatch import public
from kinetrope.runtime.routes import own_routes

@public
def negate(x):
    return _NEGATE(NegateCall(x))[0]

_ROUTES = own_routes(lambda call: [-call.x], "forward:plan_negate")
_NEGATE = Op("negate", NegateCall, _ROUTES, fake=lambda call: fresh_like(call.x))
""",
    "bench/peers/negate.py": "def negate(problem):\n    return {'liger': lambda: lambda x: 0 - x}",
    "verify/cases/negate.py": """
from kinetrope.ops.negate import formula
from kinetrope.verify.builder import INFOS, OpInfo, OpWorkload

INFOS["negate"] = OpInfo(formula.negate)

class Negate(OpWorkload):
    tokens: int
    op, pattern = "negate", "{tokens}×256"

    def call(self, new):
        return {"x": new(self.tokens, 256)}

ROWS = [("mine", Negate(4096), {"tokens": 64}, {"tokens": 3})]
""",
}
PROGRAM = """
from contextlib import suppress
from kinetrope.cli import main
from kinetrope.ops import negate

for command in ("verify negate --dtype bfloat16", "bench negate", "inspect negate", "info"):
    with suppress(SystemExit):
        main([*command.split(), "--json"] + ["--device", "cpu"] * ("inspect" not in command))
    print("\\f")
"""


@pytest.mark.slow
def test_a_new_family_is_in_every_command(tmp_path):
    package = tmp_path / "kinetrope"
    shutil.copytree(Path(kinetrope.__file__).parent, package, ignore=shutil.ignore_patterns("*.nb?"))
    for name, text in FILES.items():
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(text, "utf-8")
    ran = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert ran.returncode == 0, ran.stderr
    verified, timed, inspected, info = map(json.loads, ran.stdout.split("\f")[:4])
    expected = [(name, True, ["negate_kernel"]) for name in (USUAL, *VALUES, *LAYOUTS)]
    assert [(row["input"], row["passed"], row["kernels"]) for row in verified["checks"]] == expected
    assert {"kinetrope", "eager", "liger"} <= timed["cases"][0]["timings"].keys()
    assert inspected["cases"][0]["launches"][0]["programs"] == 4096
    assert "negate" in [each["op"] for each in info["ops"]]
