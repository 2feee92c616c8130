"""`kinetrope verify`."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from operator import call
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
    inputs: options.Inputs = None,
) -> None:
    """Check the kernels against float64. Without a GPU, the CPU kernels run and the Triton ones are interpreted."""
    cases = options.choose_cases(ops, shapes, settings, file=file, functions=functions)
    jobs = options.choose_jobs(cases, dtypes, options.DTYPES)
    from kinetrope._checks import choose_device
    from kinetrope.bench.isolation import on_each_core
    from kinetrope.runtime.routes import numba_obstacle
    from kinetrope.verify import check, machine
    from kinetrope.verify.cases import deal_inputs

    where, jobs = choose_device(device), deal_inputs(jobs, options.words(inputs))
    backends = ["cpu"] if where.type == "cpu" and numba_obstacle() is None else []
    if not functions and (find_spec("triton") or not backends):
        options.require_triton("verify")
        backends = check.kernel_routes(where) + backends
    if real and where.type != "cuda":
        raise ValueError("--real needs a GPU: the interpreter would take hours")
    routes = ["auto"] if functions else backends
    calls = [partial(check.verify_case, *job, where, real, route) for job in jobs for route in routes]
    # The interpreter takes one core, and a few ops do not repay starting more processes.
    found = on_each_core(calls) if where.type == "cpu" and not (ops or shapes or functions) else map(call, calls)
    rows: list[Row] = [row for _ in track(calls, lambda each: each.args[0].id) for row in next(found)]
    if not rows:
        options.require_triton("verify of these ops")
    if json:
        print(check.report_json(machine.describe(where), rows), end="")
    elif not all(row.absent and row.function for row in rows):
        print_rows(machine.describe(where), rows, summary, every_input=bool(inputs))
    if any(row.failed for row in rows):
        raise typer.Exit(1)
    checked = {row.function for row in rows if not row.absent}
    if row := next((row for row in rows if row.function and row.function not in checked), None):
        raise ValueError(f"{row.function} is absent everywhere, so nothing was checked: in {row.id} it {row.absent}")


def _place(row: "Row") -> str:
    return f"{row.ran_on} (hopper)" if row.route == "hopper" else row.ran_on


def _cells(row: "Row", with_input: bool, with_loss: bool) -> dict[str, str]:
    op, case = row.id.split(":")
    cells = {"function": row.function} if row.function else {}
    cells |= {"op": op, "case": case, "dtype": row.dtype, "pass": row.direction, "ran on": _place(row)}
    cells |= {"input": row.input} if with_input else {}
    for heading, value in (("error", row.error), ("allowed", row.allowed)):
        cells[heading] = "-" if row.failure else "NaN" if value is None else f"{value:.1e}"
    if with_loss:
        cells["loss"] = "" if row.loss is None else f"{row.loss:.1%}"
    return cells | {"": "ok" if row.passed else "FAILED"}


def print_rows(machine: "Machine", rows: Sequence["Row"], summary: bool = False, every_input: bool = False) -> None:
    """Unless asked for `every_input`, the table has a hard one only where it failed."""
    say(machine)
    absent, rows = [row for row in rows if row.absent], [row for row in rows if not row.absent]
    say(" ".join(text for place, text in _PLACES.items() if any(row.ran_on == place for row in rows)))
    theirs, lossy = any(row.function for row in rows), any(row.loss is not None for row in rows)
    hard, failed = sum(row.input != "usual" for row in rows), [row for row in rows if not row.passed]
    if not summary:
        with_input = every_input or any(row.input != "usual" for row in failed)
        shown = [_cells(row, with_input, lossy) for row in rows if every_input or row.input == "usual" or row.failed]
        say()
        print_records(shown, text_columns=5 + theirs + with_input)
        say()
        if lossy:
            say("In 8 bits the error is against a formula that rounds alike, and the loss against one that does not.")
    for function, why in dict.fromkeys((row.function, row.absent) for row in absent):
        same = [row for row in absent if (row.function, row.absent) == (function, why)]
        usual = [row.id if function else f"{row.id} {row.dtype}" for row in same if row.input == "usual"]
        places = ", ".join(dict.fromkeys(usual or (f"the input {row.input!r}" for row in same)))
        say(f"Not checked: {function} {why}, in {places}." if function else f"Absent: {places}, which {why}.")
    # A fault on a hard input tends to show in every case of its op, and one is enough to start from.
    causes = {row if row.input == "usual" else (row.function, row.id.split(":")[0], row.input): row for row in failed}
    for row in causes.values():
        say(f"{f'{row.function}, ' * theirs}{row.id}, {row.dtype}, {_place(row)}, {row.why}")
    if hard:
        say(f"{hard} of the checks were on hard inputs, which --inputs names and lists.")
    total = len(rows)
    say(f"{len(failed)} of {total} checks FAILED." if failed else f"All {total} checks are within their limits.")
