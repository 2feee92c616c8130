"""The folder's own shape: old import paths, and the order of its files."""

import re
from importlib import import_module
from pathlib import Path

import pytest

from kinetrope.integrations import adaln_cache

RELEASED = {
    "attaching": "AdaLNCache",
    "building": "build_payload",
    "digests": "tensor_digest",
    "loading": "AdaLNCache",
    "manifest": "Manifest",
    "numerics": "environment",
    "runs": "Run",
    "signature": "signature",
    "sources": "Transformer",
    "storage": "AdaLNSidecar",
    "watching": "Watcher",
}


@pytest.mark.parametrize(("file", "name"), RELEASED.items())
def test_a_folded_file_is_still_found(file, name):
    module = getattr(import_module("kinetrope.models.adaln_cache"), file)
    assert hasattr(module, name) and import_module(f"kinetrope.models.adaln_cache.{file}") is module


def test_each_file_imports_only_those_listed_above_it():
    order, folder = re.findall(r"^ +(\w+)  ", adaln_cache.__doc__, re.M), Path(adaln_cache.__file__).parent
    assert {*order, "__init__"} == {path.stem for path in folder.glob("*.py")}
    for place, file in enumerate(order):
        imports = re.findall(r"adaln_cache(?:\.(\w+) import| import (.*))", (folder / f"{file}.py").read_text("utf-8"))
        assert {name for one, several in imports for name in (one or several).split(", ")} <= set(order[:place])
