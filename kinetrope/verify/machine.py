"""What is installed, and what a result was measured on."""

import hashlib
import platform
import shutil
import subprocess
from dataclasses import asdict, dataclass
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

import kinetrope
from kinetrope._files import to_json

_CPU = torch.device("cpu")
_EXTRAS = {"numba": "cpu", "av": "video", "uvicorn": "play", "transformers": "transformers", "diffusers": "diffusers"}


@dataclass(frozen=True)
class Machine:
    device: str
    gpu: bool
    kinetrope: str
    commit: str | None
    source: str  # a digest of the package's code, which tells one uncommitted state from another
    torch: str
    triton: str | None
    python: str

    def __str__(self) -> str:
        commit = f" ({self.commit})" if self.commit else ""
        triton = f"Triton {self.triton}" if self.triton else "no Triton"
        ours = f"kinetrope {self.kinetrope}{commit}"
        return f"{self.device} · {ours} · torch {self.torch} · {triton} · Python {self.python}"

    def report(self, command: str, version: int = 1, **content: Any) -> str:
        """A command's JSON, under the heading that they all share."""
        return to_json({"format": f"kinetrope-{command}", "version": version, "machine": asdict(self), **content})


def describe(device: torch.device = _CPU) -> Machine:
    gpu, threads = device.type == "cuda", torch.get_num_threads()
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    name = torch.cuda.get_device_name(device) if gpu else f"{processor}, {threads} thread{'s' * (threads > 1)}"
    triton = import_module("triton").__version__ if find_spec("triton") else None
    versions = str(torch.__version__), triton, platform.python_version()
    return Machine(name, gpu, kinetrope.__version__, _commit(), _source_digest(), *versions)


def _source_digest() -> str:
    files = sorted(Path(kinetrope.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _commit() -> str | None:
    """Of the checkout that this package runs from, if it does."""
    root = Path(kinetrope.__file__).parents[1]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty", "--exclude=*", "--abbrev=12"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip() or None


def extras() -> dict[str, str | None]:
    """The version of the package that each extra installs."""
    return {
        extra: next((f"{package} {found.version}" for found in metadata.distributions(name=package)), None)
        for package, extra in _EXTRAS.items()
    }
