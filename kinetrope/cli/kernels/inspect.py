"""`kinetrope inspect`."""

from dataclasses import asdict, astuple
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kinetrope.cli import options
from kinetrope.cli.display import print_records, print_table, say, size, track
from kinetrope.cli.options import flag, option

if TYPE_CHECKING:
    from kinetrope.runtime.offline.binary import MainLoop, Report
    from kinetrope.runtime.targets import Target
    from kinetrope.verify.inspection import Inspection
    from kinetrope.verify.machine import Machine


def inspect(
    ops: options.Ops = None,
    arch: Annotated[str, option("ARCH", "sm_80, sm_86, sm_89, sm_90, sm_100, sm_120 or gfx942.")] = "sm_90",
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    dtypes: options.Dtypes = None,
    backward: Annotated[bool, flag("--backward", "Report the backward kernels too.")] = False,
    models: Annotated[bool, flag("--models", "Count the launches, bytes and FLOPs of whole models instead.")] = False,
    json: options.Json = False,
    file: options.Cases = None,
    functions: options.With = None,
) -> None:
    """Report what the kernels compile to. The GPU need not be here."""
    options.require_triton("inspect")
    from kinetrope.verify.check import describe_failure
    from kinetrope.verify.inspection import choose_target, inspect_case
    from kinetrope.verify.machine import describe
    from kinetrope.verify.user_functions import why_not

    target, machine = choose_target(arch), describe()
    arch = target.arch or target.name
    cases = options.choose_cases(ops, shapes, settings, models, file, functions)
    jobs = options.choose_jobs(cases, dtypes, ["bfloat16"])
    if models and backward:
        raise ValueError("--backward reports kernels: it does not go with --models")
    if models:
        return _count_models(jobs, target, machine, json)
    if not target.has_fp8 and (lacking := [job for job in jobs if job[0].id.endswith("fp8")]):
        jobs = [job for job in jobs if job not in lacking] or lacking  # which then says what it needs
    found, notes, failed = [], [], False
    for case, dtype in track(jobs, lambda job: job[0].id):
        try:
            found.append(inspect_case(case, dtype, target, backward))
        except Exception as error:
            if case.user is None:
                raise
            failed |= not isinstance(error, NotImplementedError)
            why = why_not(error) if isinstance(error, NotImplementedError) else f"FAILED: {describe_failure(error)}"
            notes.append(f"In {case.id}, {case.user.name} {why}")
    if not found and not failed:
        raise ValueError("\n".join(["there is nothing to report:", *notes]))
    if json:
        print(machine.report("inspect", arch=arch, cases=[asdict(each) for each in found], notes=notes), end="")
    else:
        card = f"{arch} ({target.processors} processors, {size(target.shared_bytes)} of shared memory)"
        print(f"{machine}\nCompiled for {card} at the real shapes. Nothing was timed.\n")
        rows = [_launch_row(each, report) for each in found for report in each.launches]
        print_records(rows, text_columns=4 + bool(functions))
        print("\nBytes, from an interpreted run at real widths and few tokens, so tables and weights weigh more.\n")
        print_records([_bytes_row(each) for each in found], text_columns=4 + bool(functions))
        say("\n".join(notes))
    too_large = any(report.shared_bytes > target.shared_bytes for each in found for report in each.launches)
    raise typer.Exit(1 if too_large or failed else 0)


def _count_models(jobs: list[Any], target: "Target", machine: "Machine", json: bool) -> None:
    from kinetrope.bench.account import Tally, count_parts
    from kinetrope.bench.peers import Absent
    from kinetrope.runtime.targets import UnsupportedError
    from kinetrope.verify.check import NO_FP8, dtype_name

    arch = target.arch or target.name
    records: list[dict[str, Any]] = []
    rows, notes = [], []
    for case, dtype in track(jobs, lambda job: job[0].id):
        try:
            counts = count_parts(case.real, dtype, target)
        except (Absent, UnsupportedError) as error:
            records.append({"id": case.id, "dtype": dtype_name(dtype), "absent": str(error)})
            notes.append(f"Absent: {case.id}, which {error if isinstance(error, Absent) else NO_FP8}.")
            continue
        records.append({"id": case.id, "dtype": dtype_name(dtype), "parts": {p: asdict(c) for p, c in counts.items()}})
        counts["all"] = Tally(*map(sum, zip(*map(astuple, counts.values()), strict=True)))
        for i, (part, count) in enumerate(counts.items()):
            names = ["", ""] if i else [case.id, dtype_name(dtype)]
            rows.append([*names, part, str(count.launches), size(count.bytes), f"{count.flops / 1e12:.3f}"])
    if json:
        return print(machine.report("inspect-models", arch=arch, cases=records), end="")
    print(f"{machine}\nThese are counts and not times: what one step asks of {arch}. Nothing ran.")
    print("Bytes and FLOPs are upper bounds, which ignore caches and masks, and take every ring as full.\n")
    print_table(("case", "dtype", "part", "launches", "bytes", "TFLOP"), rows, text_columns=3)
    print(*notes, sep="\n")


def _case_cells(each: "Inspection") -> dict[str, str]:
    op, name = each.id.split(":")
    return ({"function": each.function} if each.function else {}) | {"op": op, "case": name, "dtype": each.dtype}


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
        "fit an SM": str(report.resident or ""),
        "waves filled": f"{report.wave_fill:.0%}" if report.wave_fill else "",
        "issue slots": f"{each.issue_share:.0%}" if each.issue_share and report is each.launches[0] else "",
    }


def _describe_loop(loop: "MainLoop") -> str:
    faults = {"masked": loop.masked, "serialised": loop.serialised, f"{loop.padding or 0:.0%} padding": loop.padding}
    faults[f"{loop.overlapped:.0%} overlapped"] = loop.overlapped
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
