"""Imports point one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "kinetrope"
LAYERS = ["cli", "bench", "integrations", "pipelines", "models", "media", "ops", "kernels"]


def imports(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.name, f"{prefix}{alias.name}.") for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    forbidden = [f"kinetrope.{higher}." for higher in LAYERS[: LAYERS.index(layer)]] + ["triton."] * (
        layer != "kernels"
    )
    found = list(imports(layer))
    assert found
    assert [(file, name) for file, name in found if name.startswith(tuple(forbidden))] == []
