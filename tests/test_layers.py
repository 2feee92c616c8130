"""Imports point one way and never in a circle, and no package reads another's private names."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import only those in later groups, and the private modules at the package's top.
LAYERS = [
    ["cli"],
    ["server", "bench"],
    ["verify", "integrations", "pipelines"],
    ["models"],
    ["media"],
    ["ops"],
    ["kernels"],
    ["runtime"],
]
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
PACKAGES = [layer for group in LAYERS for layer in group]
NODES = {}  # of each module, and of its stub
for path in (ROOT / "kinetrope").rglob("*"):
    if path.suffix in (".py", ".pyi"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        NODES.setdefault(name, []).extend(ast.walk(ast.parse(path.read_bytes())))


def imported(module):
    """Every dotted name, in functions and under TYPE_CHECKING too. Only a package's stub has relative imports."""
    for node in NODES[module]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (".".join(filter(None, [module * node.level, node.module, alias.name])) for alias in node.names)


IMPORTS = {module: list(imported(module)) for module in NODES}


def within(package):
    found = [module for module in NODES if f"{module}.".startswith(f"kinetrope.{package}.")]
    assert found
    return found


def crossings(package, *targets):
    return [(module, name) for module in within(package) for name in IMPORTS[module] if f"{name}.".startswith(targets)]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_members(package):
    """The attributes that it sets, and the methods, functions and fields that it defines."""
    for node in (node for module in within(package) for node in NODES[module]):
        if isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(node, DEFINITIONS):
            yield from filter(is_private, (getattr(node, field, "") for field in ("attr", "id", "name")))


def test_every_package_has_a_layer():
    assert {path.parent.name for path in (ROOT / "kinetrope").glob("*/__init__.py")} == set(PACKAGES)


@pytest.mark.parametrize(("depth", "layer"), [(depth, each) for depth, group in enumerate(LAYERS) for each in group])
def test_a_layer_imports_only_those_below_it(depth, layer):
    others = [f"kinetrope.{other}." for group in LAYERS[: depth + 1] for other in group if other != layer]
    assert crossings(layer, *others) == []


def test_the_private_modules_at_the_top_import_no_layer():
    for path in (ROOT / "kinetrope").glob("_[a-z]*.py"):
        assert crossings(path.stem, *(f"kinetrope.{package}." for package in PACKAGES)) == []


@pytest.mark.parametrize("package", PACKAGES)
def test_only_the_kernels_and_their_tools_import_a_compiler(package):
    users = {module for module, _ in crossings(package, "triton.", "numba.", "llvmlite.")}
    assert users <= {*within("kernels"), *within("runtime.offline"), *within("runtime.cpu")}


@pytest.mark.parametrize("package", ["models", "integrations"])
def test_networks_and_patches_use_only_the_public_ops(package):
    assert crossings(package, "kinetrope.kernels.", "kinetrope.runtime.") == []
    assert [name for _, name in crossings(package, "kinetrope.ops.") if name.count(".") > 2] == []


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_reads_no_private_name_of_another(package):
    others = [other for other in PACKAGES if other != package]
    names = [name for _, name in crossings(package, *(f"kinetrope.{other}." for other in others))]
    assert [name for name in names if any(map(is_private, name.split(".")))] == []

    theirs = {name for other in others for name in private_members(other)} - set(private_members(package))
    attributes = [(module, getattr(node, "attr", None)) for module in within(package) for node in NODES[module]]
    assert [(module, name) for module, name in attributes if name in theirs] == []


def test_no_imports_form_a_circle():
    def modules(module):
        found = {name if name in NODES else name.rpartition(".")[0] for name in IMPORTS[module]}
        # Python has always begun to run a module's own packages before it.
        return {name for name in found if name in NODES and not f"{module}.".startswith(f"{name}.")}

    order = TopologicalSorter({module: modules(module) for module in NODES}).static_order()
    assert set(order) == set(NODES)
