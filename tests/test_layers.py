"""Imports point one way, and never in a circle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import only those in later groups, and the private modules at the package's top.
LAYERS = [["cli"], ["bench"], ["integrations", "pipelines"], ["models"], ["media"], ["ops"], ["kernels"]]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "kinetrope").rglob("*.py")
}


def imported(path):
    """Every dotted name, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


IMPORTS = {module: list(imported(path)) for module, path in FILES.items()}


def crossings(source, *targets):
    within = [module for module in IMPORTS if f"{module}.".startswith(f"{source}.")]
    assert within
    return [(module, name) for module in within for name in IMPORTS[module] if f"{name}.".startswith(targets)]


@pytest.mark.parametrize(("depth", "layer"), [(depth, each) for depth, group in enumerate(LAYERS) for each in group])
def test_a_layer_imports_only_those_below_it(depth, layer):
    others = [f"kinetrope.{other}." for group in LAYERS[: depth + 1] for other in group if other != layer]
    assert crossings(f"kinetrope.{layer}", *others, *["triton."] * (layer != "kernels")) == []


def test_the_private_modules_at_the_top_import_no_layer():
    layers = [f"kinetrope.{layer}." for group in LAYERS for layer in group]
    for path in (ROOT / "kinetrope").glob("_[a-z]*.py"):
        assert crossings(f"kinetrope.{path.stem}", *layers) == []


@pytest.mark.parametrize("layer", ["models", "integrations"])
def test_networks_and_patches_use_only_the_public_ops(layer):
    assert crossings(f"kinetrope.{layer}", "kinetrope.ops._", "kinetrope.kernels.") == []


def test_no_imports_form_a_circle():
    def modules(module):
        found = {name if name in FILES else name.rpartition(".")[0] for name in IMPORTS[module]}
        # Python has always begun to run a module's own packages before it.
        return {name for name in found if name in FILES and not f"{module}.".startswith(f"{name}.")}

    order = TopologicalSorter({module: modules(module) for module in FILES}).static_order()
    assert set(order) == set(FILES)
