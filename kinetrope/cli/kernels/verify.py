"""`kinetrope verify`."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from kinetrope.cli import options
from kinetrope.cli.display import print_records, say, track

if TYPE_CHECKING:
    from kinetrope.verify.check import Row
    from kinetrope.verify.machine import Machine

_PLACES = {
    "gpu": "The kernels ran on the GPU.",
    "interpreter": "The Triton kernels ran in Triton's interpreter, not on a GPU.",
    "cpu": "The CPU kernels ran compiled.",
    "pytorch": "Where no Triton kernel was launched, the function ran as it is.",
}


def verify(
    ops: options.Ops = None,
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    dtypes: options.Dtypes = None,
    device: options.Device = None,
    real: Annotated[bool, typer.Option("--real", help="At the models' full shapes, which needs a GPU.")] = False,
    json: options.Json = False,
    summary: options.Summary = False,
    file: options.Cases = None,
    functions: options.With = None,
) -> None:
    """Check the kernels against float64. Without a GPU, the CPU kernels run and the Triton ones are interpreted."""
    cases = options.choose_cases(ops, shapes, settings, file=file)
    jobs, users = options.choose_jobs(cases, dtypes, options.DTYPES), options.choose_user_functions(functions, cases)
    from kinetrope._checks import choose_device
    from kinetrope.runtime.routes import numba_obstacle
    from kinetrope.verify import check, machine

    where = choose_device(device)
    backends = ["cpu"] if where.type == "cpu" and numba_obstacle() is None else []
    if not users and (find_spec("triton") or not backends):
        options.require_triton("verify")
        backends = check.kernel_routes(where) + backends
    if real and where.type != "cuda":
        raise ValueError("--real needs a GPU: the interpreter would take hours")
    rows: list[Row] = []
    for case, dtype in track(jobs, lambda job: job[0].id):
        rows += [row for each in users for row in check.verify_user_function(each, case, dtype, where, real)]
        for backend in [] if users else backends:
            rows += check.verify_case(case, dtype, where, real, backend)
    for name, _ in users:
        if all(row.absent for row in rows if row.function == name):
            why = next(row for row in rows if row.function == name)
            raise ValueError(f"{name} was absent from every case, so nothing was checked: in {why.id} it {why.absent}")
    if not rows:
        options.require_triton("verify of these ops")
    if json:
        print(check.report_json(machine.describe(where), rows), end="")
    else:
        print_rows(machine.describe(where), rows, summary)
    raise typer.Exit(1 if any(row.failed for row in rows) else 0)


def _place(row: "Row") -> str:
    return f"{row.ran_on} (hopper)" if row.route == "hopper" else row.ran_on


def _cells(row: "Row", with_loss: bool) -> dict[str, str]:
    op, case = row.id.split(":")
    cells = {"function": row.function} if row.function else {}
    cells |= {"op": op, "case": case, "dtype": row.dtype, "pass": row.direction, "ran on": _place(row)}
    for heading, value in (("error", row.error), ("allowed", row.allowed)):
        cells[heading] = "-" if row.failure else "NaN" if value is None else f"{value:.1e}"
    if with_loss:
        cells["loss"] = "" if row.loss is None else f"{row.loss:.1%}"
    return cells | {"": "ok" if row.passed else "FAILED"}


def print_rows(machine: "Machine", rows: Sequence["Row"], summary: bool = False) -> None:
    say(machine)
    absent, rows = [row for row in rows if row.absent], [row for row in rows if not row.absent]
    say(" ".join(text for place, text in _PLACES.items() if any(row.ran_on == place for row in rows)))
    theirs = any(row.function for row in rows)
    lossy = any(row.loss is not None for row in rows)
    if not summary:
        say()
        print_records([_cells(row, lossy) for row in rows], text_columns=5 + theirs)
        say()
        if lossy:
            say("In 8 bits the error is against a formula that rounds alike, and the loss against one that does not.")
    for row in absent:
        if row.function is None:
            say(f"Absent: {row.id}, {row.dtype}, which {row.absent}.")
    for function, why in dict.fromkeys((row.function, row.absent) for row in absent if row.function):
        ids = dict.fromkeys(row.id for row in absent if (row.function, row.absent) == (function, why))
        say(f"Not checked: {function} {why}, in {', '.join(ids)}.")
    failed, total = [row for row in rows if not row.passed], len(rows)
    for row in failed:
        why = row.failure or "the error is larger than allowed"
        say(f"{f'{row.function}, ' * theirs}{row.id}, {row.dtype}, {row.direction}, {_place(row)}: {why}")
    say(f"{len(failed)} of {total} checks FAILED." if failed else f"All {total} checks are within their limits.")
