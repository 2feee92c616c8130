"""Every public name, argument and flag, pinned in `samples/surface.txt`.

A program written against a release keeps working, so a line there may gain an optional argument, but never lose one.
After adding to the surface, run `python -m tests.test_surface` and read the diff.
"""

import inspect
import re
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path

import typer
from torch import nn

from kinetrope.cli import app
from kinetrope.integrations.patching import PatchSummary
from kinetrope.models.streams import RingState
from kinetrope.pipelines import World
from kinetrope.pipelines.llada2.offload import TideOffload

PINNED = Path(__file__).parent / "samples" / "surface.txt"
PUBLIC = [
    "kinetrope",
    "kinetrope.ops",
    "kinetrope.ops.compat",
    "kinetrope.models",
    "kinetrope.pipelines",
    "kinetrope.integrations",
    "kinetrope.integrations.patching",
    "kinetrope.media",
    "kinetrope.server",
    "kinetrope.testing",
]
# Classes that users are handed, but never make.
RETURNED = [TideOffload, RingState, World, PatchSummary]


def signature(function):
    found = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in found.parameters.values() if each.name != "self"]
    return re.sub(" at 0x[0-9a-f]+", "", str(found.replace(parameters=bare, return_annotation=found.empty)))


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kinetrope")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    if is_dataclass(cls) and cls not in RETURNED:
        names -= set(inspect.signature(cls).parameters)
    if issubclass(cls, nn.Module):  # whose layers are private
        names = {name for name in names if hasattr(cls, name) or name in ("config", "offload")}
    return sorted(name for name in names if not name.startswith("_") or name == "__call__")


def describe(name, value):
    if inspect.ismodule(value):
        if value.__name__ not in PUBLIC:
            yield from exports(value)
    elif inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name}, a {value.__base__.__name__}"
    elif callable(value):
        yield name if value in RETURNED else f"{name}{signature(value)}"
        for member in members(value) if inspect.isclass(value) else ():
            yield from describe(f"{name}.{member}", getattr(value, member, None))
    else:
        yield name


def exports(module, path=None):
    for name in sorted(module.__all__):
        yield from describe(f"{path or module.__name__}.{name}", getattr(module, name))


def commands(name, command):
    words = [
        "/".join(each.opts + each.secondary_opts) + ("!" if each.required else f"={each.default}")
        for each in command.params
    ]
    yield " ".join([name, *words])
    for word, child in sorted(getattr(command, "commands", {}).items()):
        yield from commands(f"{name} {word}", child)


def surface():
    lines = [line for name in PUBLIC for line in exports(import_module(name), name)]
    lines += [*describe("LLaDA2.offload", TideOffload), *describe("a transformer's state", RingState)]
    return lines + list(commands("$ kinetrope", typer.main.get_command(app)))


def test_the_surface_is_the_pinned_one():
    assert surface() == PINNED.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n", encoding="utf-8")
