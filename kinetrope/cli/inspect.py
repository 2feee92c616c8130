"""`kinetrope inspect`."""

from dataclasses import asdict
from itertools import product
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kinetrope._files import to_json
from kinetrope.cli import options
from kinetrope.cli.display import print_table, size, track

if TYPE_CHECKING:
    from kinetrope.bench.inspection import Inspection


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
    from kinetrope._checks import choose_device
    from kinetrope.bench.inspection import choose_target, inspect_case
    from kinetrope.bench.machine import describe

    target = choose_target(arch)
    jobs = list(product(options.choose_cases(ops, shapes, settings), options.choose_dtypes(dtypes, ["bfloat16"])))
    found = [inspect_case(case, dtype, target, backward) for case, dtype in track(jobs, lambda job: job[0].id)]
    machine = describe(choose_device("cpu"))
    if json:
        heading: dict[str, Any] = {
            "format": "kinetrope-inspect",
            "version": 1,
            "machine": asdict(machine),
            "arch": target.name,
        }
        print(to_json({**heading, "cases": [asdict(each) for each in found]}), end="")
    else:
        print(
            f"{machine}\nCompiled for {target.name} ({target.processors} processors, "
            f"{size(target.shared_bytes)} of shared memory) at the real shapes. Nothing was timed.\n"
        )
        _print_kernels(found)
        print("\nBytes, from an interpreted run at real widths and few tokens, so tables and weights weigh more.\n")
        _print_bytes(found)
    raise typer.Exit(
        1 if any(report.shared_bytes > target.shared_bytes for each in found for report in each.launches) else 0
    )


def _print_kernels(found: "list[Inspection]") -> None:
    rows = []
    for each in found:
        for place, report in enumerate(each.launches):
            loop = report.main_loop
            faults = (
                {"masked": loop.masked, "serialised": loop.serialised, f"{loop.padding or 0:.0%} padding": loop.padding}
                if loop
                else {}
            )
            rows.append(
                [
                    *((*each.id.split(":"), each.dtype) if place == 0 else ("", "", "")),
                    report.kernel.removesuffix("_kernel"),
                    *map(str, (report.programs, report.warps, report.registers)),
                    size(report.spilled_bytes),
                    size(report.shared_bytes),
                    *(",".join(map(str, bits)) for bits in (report.load_bits, report.store_bits)),
                    report.tensor_core or "",
                    "yes" if report.pipelined else "no" if report.tensor_core else "",
                    ", ".join([str(loop.instructions), *filter(faults.get, faults)]) if loop else "",
                ]
            )
    headings = (
        "op",
        "case",
        "dtype",
        "launch",
        "grid",
        "warps",
        "registers",
        "spills",
        "shared",
        "load bits",
        "store bits",
    )
    print_table((*headings, "tensor core", "pipelined", "loop instructions"), rows, text_columns=4)


def _print_bytes(found: "list[Inspection]") -> None:
    rows = [
        [
            *each.id.split(":"),
            each.dtype,
            each.traced_shape,
            size(each.bytes.least),
            *(f"{count / max(each.bytes.least, 1):.2f}×" for count in (each.bytes.requested, each.bytes.distinct)),
            ", ".join(
                dict.fromkeys(
                    t.argument
                    for t in each.bytes.arguments
                    if t.read > t.distinct_read or t.written > t.distinct_written
                )
            ),
        ]
        for each in found
    ]
    print_table(
        ("op", "case", "dtype", "traced shape", "fewest", "requested", "distinct", "asked for more than once"),
        rows,
        text_columns=4,
    )
