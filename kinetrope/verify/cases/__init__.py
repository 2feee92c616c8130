"""The one list of cases, which feeds the commands and the tests, and a user's choice among them and their sizes.

Each family has a module here, which adds its ops to `INFOS` and lists its cases in `ROWS`. A row is a name, the
workload at its real size, and the sizes that differ for timing on a CPU and for the interpreter.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from difflib import get_close_matches
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

import torch

from kinetrope.verify.builder import INFOS
from kinetrope.verify.hard import LAYOUTS, USUAL, VALUES
from kinetrope.verify.problem import Case, Workload, make_case

Job = tuple[Case, torch.dtype]

_ROWS = [row for family in iter_modules(__path__) for row in import_module(f"{__name__}.{family.name}").ROWS]
CASES = tuple(make_case(real.op, name, real, medium, small) for name, real, medium, small in _ROWS)
LARGEST_SIZE = 2**20
LARGEST_BYTES = 2**36  # of a call's inputs and outputs in 16 bits

_LARGEST_INTERPRETED = 2**22
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def select(ops: Sequence[str] = (), shapes: Sequence[str] = (), among: Sequence[Case] = CASES) -> list[Case]:
    """The cases of these ops, and of these models or case names; of all, where none is named."""
    all_ops, models = list(dict.fromkeys(case.op for case in among)), list(dict.fromkeys(case.model for case in among))
    ops = [_known("op", op.replace("-", "_"), all_ops, all_ops) for op in ops]
    shapes = [_known("model", shape, [*models, *(case.name for case in among)], models) for shape in shapes]
    chosen = [case for case in among if case.op in (ops or all_ops) and {case.model, case.name} & {*(shapes or models)}]
    if not chosen:
        available = ", ".join(dict.fromkeys(case.model for case in among if case.op in ops))
        raise ValueError(f"{', '.join(shapes)} has no case for {', '.join(ops)}; these do: {available}")
    return chosen


def first_of_each_op(cases: Sequence[Case]) -> list[Case]:
    return [next(case for case in cases if case.op == op) for op in dict.fromkeys(case.op for case in cases)]


def inputs_of(case: Case, names: Sequence[str] = ("all",)) -> tuple[str, ...]:
    """Those of these inputs that it has. One that a user has recorded or set keeps its sizes and options."""
    every = [USUAL, *VALUES, *LAYOUTS, *(() if case.chosen_by else INFOS[case.op].variations)]
    if case.op.endswith("attention"):
        every.remove("inf")  # on which kernels differ: PyTorch's own may give zeros
    return tuple(name for name in every if {name, "all"} & set(names))


def deal_inputs(jobs: Sequence[Job], names: Sequence[str] = ()) -> list[Job]:
    """Give each job the inputs that are named. Otherwise a user's function gets all, since it may cover only one case,
    and our kernels get each hard input once for each op, in the time that the interpreter can spare."""
    known = list(dict.fromkeys(name for case, _ in jobs for name in inputs_of(case)))
    names, dealt = [_known("input", name, ["all", *known], known) for name in names], []
    turns = {op: [place for place, (case, _) in enumerate(jobs) if case.op == op] for op in INFOS}
    for number, (case, dtype) in enumerate(jobs):
        usual, *hard = inputs_of(case)
        share = usual, *hard[turns[case.op].index(number) :: len(turns[case.op])]
        dealt.append((replace(case, inputs=inputs_of(case, names or ["all"]) if names or case.user else share), dtype))
    return dealt


def _known(kind: str, name: str, accepted: Sequence[str], listed: Sequence[str]) -> str:
    if name not in accepted:
        hint = "".join(f" Did you mean {guess}?" for guess in get_close_matches(name, accepted, n=1))
        raise ValueError(f"unknown {kind} {name!r}.{hint} The {kind}s are {', '.join(listed)}")
    return name


def customise(case: Case, settings: Sequence[str]) -> Case:
    """Apply settings such as `tokens=4096` to a case. Lengths too great to interpret leave its small form short."""
    kinds = {each.name: each.type for each in fields(case.real)}
    changes = {}
    for setting in settings:
        name, equals, text = (part.strip().lower() for part in setting.partition("="))
        name = name.replace("-", "_")
        if not equals or name not in kinds:
            current = " ".join(f"{name}={_spell(getattr(case.real, name))}" for name in kinds)
            raise ValueError(
                f"--set takes NAME=VALUE with a size of {case.op}, got {setting!r}. {case.id} has {current}"
            )
        changes[name] = _parse(name, kinds[name], text, least=0 if name in case.real.may_be_zero else 1)
    real = replace(case.real, **changes)
    _try_without_memory(case, real)

    def shrunk(form: Workload, most_bytes: int) -> Workload:
        """A shrunk head count may not suit the changes, and a changed length may be too great."""
        lengths = {name: getattr(form, name) for name in form.length_fields}
        for workload in (replace(form, **changes), replace(real, **lengths | changes), replace(real, **lengths)):
            with suppress(ValueError):
                if _try_without_memory(case, workload) <= most_bytes:
                    return workload
        return real

    medium, small = shrunk(case.medium, LARGEST_BYTES), shrunk(case.small, _LARGEST_INTERPRETED)
    chosen_by = tuple(f"--set={setting}" for setting in settings)
    return Case(case.op, f"{case.name}+custom", real, medium, small, chosen_by=chosen_by)


def _parse(name: str, kind: Any, text: str, least: int) -> Any:
    def size(digits: str) -> int:
        if not digits.strip().isdecimal() or not least <= int(digits) <= LARGEST_SIZE:
            raise ValueError(
                f"{name} must be a whole number from {least} to {LARGEST_SIZE}, in plain digits, got {digits!r}"
            )
        return int(digits)

    if text == "none" and kind in (int | None, str | None):
        return None
    if kind in (str, str | None):
        return text
    if kind is bool:
        if text not in _BOOLEANS:
            raise ValueError(f"{name} must be true or false, got {text!r}")
        return _BOOLEANS[text]
    if kind == tuple[int, ...]:
        return tuple(size(part) for part in text.split(","))
    if kind == tuple[tuple[int, int], ...]:
        grids = [part.replace("×", "x").split("x") for part in text.split(",")]
        if any(len(grid) != 2 for grid in grids):
            raise ValueError(f"{name} must be HEIGHTxWIDTH, with commas between images, got {text!r}")
        return tuple((size(height), size(width)) for height, width in grids)
    return size(text)


def _spell(value: Any) -> str:
    if isinstance(value, tuple):
        parts = ["x".join(map(str, item)) if isinstance(item, tuple) else str(item) for item in value]
        return ",".join(parts if len(parts) <= 4 else [*parts[:4], "…"])
    return str(value).lower()


def _try_without_memory(case: Case, workload: Workload) -> int:
    """Returns the bytes that it moves."""
    try:
        moved = workload.least_bytes(torch.bfloat16)
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"{case.id} cannot take these sizes: {error}") from None
    if moved > LARGEST_BYTES:
        raise ValueError(f"{case.id} would move {moved / 2**30:.0f} GiB; the limit is {LARGEST_BYTES // 2**30}")
    return moved
