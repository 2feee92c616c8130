"""`kinetrope verify`."""

from collections.abc import Sequence
from importlib.util import find_spec
from itertools import product
from typing import TYPE_CHECKING, Annotated

import typer

from kinetrope.cli import options
from kinetrope.cli.display import print_table, track

if TYPE_CHECKING:
    from kinetrope.bench.machine import Machine
    from kinetrope.bench.verify import Row

_PLACES = {
    "gpu": "The kernels ran on the GPU.",
    "interpreter": "The Triton kernels ran in Triton's interpreter, not on a GPU.",
    "cpu": "The CPU kernels ran compiled.",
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
) -> None:
    """Check the kernels against float64. Without a GPU, the CPU kernels run and the Triton ones are interpreted."""
    jobs = list(product(options.choose_cases(ops, shapes, settings), options.choose_dtypes(dtypes, options.DTYPES)))
    from kinetrope._checks import choose_device
    from kinetrope.bench.machine import describe
    from kinetrope.bench.verify import report_json, verify_case
    from kinetrope.ops._routes import numba_obstacle

    where = choose_device(device)
    backends = ["cpu"] if where.type == "cpu" and numba_obstacle() is None else []
    if find_spec("triton") or not backends:
        options.require_triton("verify")
        backends.insert(0, "triton")
    if real and where.type != "cuda":
        raise ValueError("--real needs a GPU: the interpreter would take hours")
    rows = [
        row
        for case, dtype in track(jobs, lambda job: job[0].id)
        for backend in backends
        for row in verify_case(case, dtype, where, real, backend)
    ]
    if not rows:
        options.require_triton("verify of these ops")
    if json:
        print(report_json(describe(where), rows), end="")
    else:
        print_rows(describe(where), rows, summary)
    raise typer.Exit(1 if any(row.failed for row in rows) else 0)


def print_rows(machine: "Machine", rows: Sequence["Row"], summary: bool = False) -> None:
    print(machine)
    print(" ".join(text for place, text in _PLACES.items() if any(row.ran_on == place for row in rows)))
    absent, rows = [row for row in rows if row.absent], [row for row in rows if not row.absent]
    lossy = any(row.loss is not None for row in rows)
    cells = [
        [
            *row.id.split(":"),
            row.dtype,
            row.direction,
            row.ran_on,
            *("-" if row.failure else "NaN" if value is None else f"{value:.1e}" for value in (row.error, row.allowed)),
            *["" if row.loss is None else f"{row.loss:.1%}"] * lossy,
            "ok" if row.passed else "FAILED",
        ]
        for row in rows
    ]
    if not summary:
        print()
        headings = ("op", "case", "dtype", "pass", "ran on", "error", "allowed", *["loss"] * lossy, "")
        print_table(headings, cells, text_columns=5)
        print()
        if lossy:
            print("In 8 bits the error is against a formula that rounds alike, and the loss against one that does not.")
    for row in absent:
        print(f"Absent: {row.id}, {row.dtype}, which {row.absent}.")
    failed = [row for row in rows if not row.passed]
    for row in failed:
        print(
            f"{row.id}, {row.dtype}, {row.direction}, {row.ran_on}: {row.failure or 'the error is larger than allowed'}"
        )
    print(
        f"{len(failed)} of {len(rows)} checks FAILED." if failed else f"All {len(rows)} checks are within their limits."
    )
