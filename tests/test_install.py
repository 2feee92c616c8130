"""Installed outside the checkout, beside only the dependencies that it declares."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def run(*command, cwd, status=0):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ran = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran.stderr if status else ran.stdout


def closure(requirements):
    found, pending = set(), [(line, "") for line in requirements]
    while pending:
        line, extra = pending.pop()
        wanted = Requirement(line)
        if wanted.marker is None or wanted.marker.evaluate({"extra": extra}):
            for key in {(canonicalize_name(wanted.name), each) for each in ("", *wanted.extras)} - found:
                found.add(key)
                pending += [(line, key[1]) for line in metadata.requires(key[0]) or ()]
    return {name for name, _ in found}


def install(folder, package, without=()):
    """A new environment, whose dependencies are links to ours: torch is gigabytes to install again."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    for distribution in map(metadata.distribution, closure(PROJECT["dependencies"]) - set(without)):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps", package, cwd=folder)
    assert (site / "kinetrope/py.typed").is_file()
    assert sorted(os.listdir(site / "kinetrope/server/page")) == sorted(os.listdir(ROOT / "kinetrope/server/page"))
    return lambda *arguments, status=0: run(folder / "bin/kinetrope", *arguments, cwd=folder, status=status)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, committed."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "kinetrope", folder / "kinetrope")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add -A", "commit --no-gpg-sign -m all"):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=repository)
    return next(repository.glob("dist/*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_verify_and_bench(source, repository, wheel, tmp_path):
    kinetrope = install(tmp_path, wheel if source == "wheel" else f"git+{repository.as_uri()}")
    cases = ["rope" if source == "git" else "varlen_attention", "--shapes", "navit"]
    assert "checks are within their limits" in kinetrope("verify", *cases, "--dtype", "bfloat16")
    kinetrope("bench", *cases, "--out", "run.json", "--plot", "run.png")
    assert {case["failure"] for case in json.loads((tmp_path / "run.json").read_text())["cases"]} == {None}
    assert Image.open(tmp_path / "run.png").format == "PNG"


def test_without_triton_or_any_extra(wheel, tmp_path):
    kinetrope = install(tmp_path, wheel, without=["triton"])
    info = json.loads(kinetrope("info", "--json"))
    assert info["machine"]["triton"] is None and set(info["extras"].values()) == {None}
    run(tmp_path / "bin/python", "-c", "from kinetrope import *; from kinetrope.models import *", cwd=tmp_path)

    Image.new("RGB", (56, 28)).save(tmp_path / "photo.png")
    golden = ROOT / "tests/golden"
    assert "Wrote" in kinetrope("encode", golden / "navit", "photo.png", "--out", "tokens.safetensors")
    assert "navit" in kinetrope("bench", "rope", "--shapes", "navit")
    assert "transformers" in kinetrope("bench", "--models", "encode")

    for package, arguments in (
        ("triton", ["verify"]),
        ("triton", ["inspect"]),
        ("triton", ["bench", "--host"]),
        ("av", ["rollout", golden / "waypoint", "--random-weights", "--steps", "1", "--out", "world.mp4"]),
        ("av starlette uvicorn websockets", ["play", golden / "waypoint", "--random-weights"]),
        ("transformers", ["generate", golden / "llada2", "Hello"]),
    ):
        (message,) = kinetrope(*arguments, status=2).splitlines()
        assert f"pip install {package}" in message
