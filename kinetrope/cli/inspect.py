"""`kinetrope inspect`."""

from dataclasses import asdict
from itertools import product
from typing import TYPE_CHECKING, Annotated

import typer

from kinetrope.cli import options
from kinetrope.cli.display import print_records, size, track

if TYPE_CHECKING:
    from kinetrope.bench.inspection import Inspection
    from kinetrope.kernels.offline.binary import MainLoop, Report


def inspect(
    ops: options.Ops = None,
    arch: Annotated[str, typer.Option(metavar="ARCH", help="sm_80, sm_89, sm_90, sm_100, sm_120 or gfx942.")] = "sm_90",
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    dtypes: options.Dtypes = None,
    backward: Annotated[bool, typer.Option("--backward", help="Report the backward kernels too.")] = False,
    json: options.Json = False,
) -> None:
    """Report what the kernels compile to. The GPU need not be here."""
    options.require_triton("inspect")
    from kinetrope.bench.inspection import choose_target, inspect_case
    from kinetrope.bench.machine import describe

    target = choose_target(arch)
    jobs = list(product(options.choose_cases(ops, shapes, settings), options.choose_dtypes(dtypes, ["bfloat16"])))
    found = [inspect_case(case, dtype, target, backward) for case, dtype in track(jobs, lambda job: job[0].id)]
    machine = describe()
    if json:
        print(machine.report("inspect", arch=target.name, cases=[asdict(each) for each in found]), end="")
    else:
        print(
            f"{machine}\nCompiled for {target.name} ({target.processors} processors, "
            f"{size(target.shared_bytes)} of shared memory) at the real shapes. Nothing was timed.\n"
        )
        rows = [_launch_row(each, report) for each in found for report in each.launches]
        print_records(rows, text_columns=4)
        print("\nBytes, from an interpreted run at real widths and few tokens, so tables and weights weigh more.\n")
        print_records([_bytes_row(each) for each in found], text_columns=4)
    raise typer.Exit(
        1 if any(report.shared_bytes > target.shared_bytes for each in found for report in each.launches) else 0
    )


def _case_cells(each: "Inspection") -> dict[str, str]:
    op, name = each.id.split(":")
    return {"op": op, "case": name, "dtype": each.dtype}


def _launch_row(each: "Inspection", report: "Report") -> dict[str, str]:
    return {
        **(_case_cells(each) if report is each.launches[0] else dict.fromkeys(_case_cells(each), "")),
        "launch": report.kernel.removesuffix("_kernel"),
        "grid": str(report.programs),
        "warps": str(report.warps),
        "registers": str(report.registers),
        "spills": size(report.spilled_bytes),
        "shared": size(report.shared_bytes),
        "load bits": ",".join(map(str, report.load_bits)),
        "store bits": ",".join(map(str, report.store_bits)),
        "tensor core": report.tensor_core or "",
        "pipelined": "yes" if report.pipelined else "no" if report.tensor_core else "",
        "loop instructions": _describe_loop(report.main_loop) if report.main_loop else "",
    }


def _describe_loop(loop: "MainLoop") -> str:
    faults = {"masked": loop.masked, "serialised": loop.serialised, f"{loop.padding or 0:.0%} padding": loop.padding}
    return ", ".join([str(loop.instructions), *filter(faults.get, faults)])


def _bytes_row(each: "Inspection") -> dict[str, str]:
    moved = each.bytes
    repeated = (t.argument for t in moved.arguments if t.read > t.distinct_read or t.written > t.distinct_written)
    return {
        **_case_cells(each),
        "traced shape": each.traced_shape,
        "fewest": size(moved.least),
        "requested": f"{moved.requested / max(moved.least, 1):.2f}×",
        "distinct": f"{moved.distinct / max(moved.least, 1):.2f}×",
        "asked for more than once": ", ".join(dict.fromkeys(repeated)),
    }
