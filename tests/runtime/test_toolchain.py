import os
import subprocess
import sys
from unittest.mock import PropertyMock

import pytest
from triton.runtime import driver

from kinetrope.runtime import routes


@pytest.mark.parametrize(
    ("compiler", "header", "named"),
    [("/no/such/cc", True, "C compiler"), (sys.executable, False, "Python.h"), (sys.executable, True, "no libcuda")],
    ids=["compiler", "header", "other"],
)
def test_what_is_missing_is_named(compiler, header, named, monkeypatch, tmp_path):
    monkeypatch.setattr(type(driver), "active", PropertyMock(side_effect=RuntimeError("no libcuda")))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr("sysconfig.get_config_var", lambda name: str(tmp_path))
    if header:
        (tmp_path / "Python.h").touch()
    assert named in routes._why_no_launcher()


@pytest.mark.gpu
def test_without_a_compiler_auto_warns_once_and_info_says_why(tmp_path):
    program = """
import torch, warnings
from kinetrope import cli, ops
warnings.simplefilter("always")
for width in (8, 16):
    x = torch.randn(3, width, device="cuda")
    torch.testing.assert_close(ops.adaln(x).cpu(), torch.layer_norm(x.cpu(), [width], eps=1e-6))
cli.main(["info", "--json"])
"""
    environment = {**os.environ, "CC": "/no/such/cc", "TRITON_CACHE_DIR": str(tmp_path)}
    ran = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.count("needs a C compiler") == 1 and "needs a C compiler" in ran.stdout
