"""`kinetrope verify`."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Annotated

import typer

from kinetrope.cli import options
from kinetrope.cli.display import print_table, track

if TYPE_CHECKING:
    from kinetrope.bench.machine import Machine
    from kinetrope.bench.verify import Row


def verify(
    ops: options.Ops = None,
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    dtypes: options.Dtypes = None,
    device: options.Device = None,
    real: Annotated[bool, typer.Option("--real", help="At the models' full shapes, which needs a GPU.")] = False,
    json: options.Json = False,
) -> None:
    """Check the kernels against float64. They run on the GPU, or else in the interpreter."""
    options.require_triton("verify")
    jobs = list(product(options.choose_cases(ops, shapes, settings), options.choose_dtypes(dtypes, options.DTYPES)))
    from kinetrope.bench.machine import choose_device, describe
    from kinetrope.bench.verify import report_json, verify_case

    where = choose_device(device)
    if real and where.type != "cuda":
        raise ValueError("--real needs a GPU: the interpreter would take hours")
    rows = [row for case, dtype in track(jobs, lambda job: job[0].id) for row in verify_case(case, dtype, where, real)]
    if json:
        print(report_json(describe(where), rows), end="")
    else:
        print_rows(describe(where), rows)
    raise typer.Exit(0 if all(row.passed for row in rows) else 1)


def print_rows(machine: "Machine", rows: Sequence["Row"]) -> None:
    print(machine)
    print(
        "The kernels ran on the GPU.\n" if machine.gpu else "The kernels ran in Triton's interpreter, not on a GPU.\n"
    )
    cells = [
        [
            *row.id.split(":"),
            row.dtype,
            row.direction,
            row.ran_on,
            *("-" if row.failure else "NaN" if value is None else f"{value:.1e}" for value in (row.error, row.allowed)),
            "ok" if row.passed else "FAILED",
        ]
        for row in rows
    ]
    print_table(("op", "case", "dtype", "pass", "ran on", "error", "allowed", ""), cells, text_columns=5)
    failed = [row for row in rows if not row.passed]
    print()
    for row in failed:
        print(f"{row.id}, {row.dtype}, {row.direction}: {row.failure or 'the error is larger than allowed'}")
    print(
        f"{len(failed)} of {len(rows)} checks FAILED." if failed else f"All {len(rows)} checks are within their limits."
    )
