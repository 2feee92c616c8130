"""The one list of cases, which feeds `verify`, `bench`, `inspect`, `tune` and the tests.

Each family has a module here, which adds its ops to `INFOS` and lists its cases in `ROWS`. A row is a name, the
workload at its real size, and the sizes that differ for timing on a CPU and for the interpreter.
"""

from collections.abc import Sequence
from difflib import get_close_matches
from importlib import import_module
from pkgutil import iter_modules

from kinetrope.verify.problem import Case, make_case

_ROWS = [row for family in iter_modules(__path__) for row in import_module(f"{__name__}.{family.name}").ROWS]
CASES = tuple(make_case(real.op, name, real, medium, small) for name, real, medium, small in _ROWS)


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


def _known(kind: str, name: str, accepted: Sequence[str], listed: Sequence[str]) -> str:
    if name not in accepted:
        hint = "".join(f" Did you mean {guess}?" for guess in get_close_matches(name, accepted, n=1))
        raise ValueError(f"unknown {kind} {name!r}.{hint} The {kind}s are {', '.join(listed)}")
    return name
