"""`kinetrope tune`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from kinetrope._files import check_writable
from kinetrope.cli import options
from kinetrope.cli.display import print_table, progress_bar, say

if TYPE_CHECKING:
    from kinetrope.bench.tune import Contest


def tune(
    ops: options.Ops = None,
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    device: options.Device = None,
    routes: Annotated[bool, typer.Option("--routes", help="Only choose among the routes, and try no tiles.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Measure again what the file already holds.")] = False,
    file: options.Cases = None,
) -> None:
    """Find the fastest routes and tile sizes for your GPU. The verified winners are saved for the ops to use."""
    options.require_triton("tune")
    workloads = [case.real for case in options.choose_cases(ops, shapes, settings, file=file)]
    from kinetrope._checks import choose_device
    from kinetrope.bench.tune import prepare, rank_routes, run_sweeps, sweeps_to_run
    from kinetrope.verify.machine import describe

    where = choose_device(device)
    target, path = prepare(where)
    check_writable(path, overwrite=True)
    print(f"{describe(where)}\n")

    def rank(force: bool) -> "list[Contest]":
        with progress_bar() as update:
            return rank_routes(workloads, where, str(target.gpu), force, update)

    # Routes come first, since only there can a kernel that hangs be stopped. Better tiles may then change the order.
    contests = rank(force)
    sweeps = [] if routes else sweeps_to_run(workloads, target, force)
    if sweeps:
        with progress_bar(sum((len(sweep.tiles) - 1) * len(sweep.workloads) for sweep in sweeps)) as update:
            run_sweeps(sweeps, where, str(target.gpu), update)
        rows = []
        for sweep in sweeps:
            sizes = " ".join(f"{name}={value}" for name, value in sweep.winner._asdict().items())
            rows.append([sweep.key, sizes, f"{sweep.gain:.2f}×", str(len(sweep.rejected))])
        print_table(("kernel", "tile", "over the built-in tile", "tiles rejected"), rows, text_columns=2)
        print()
        contests = rank(force=True)
    failed = print_contests(contests)
    if contests or sweeps:
        print(f"Saved in {path}. Delete it to return to the built-in routes and tiles.")
    else:
        print(f"{path} lacks nothing for these cases. Pass --force to measure them again.")
    raise typer.Exit(1 if failed else 0)


def print_contests(contests: "Sequence[Contest]") -> bool:
    """Whether a kernel of ours was rejected."""
    from kinetrope.runtime.context import HOPPER, TRITON

    if not contests:
        return False
    measured = (each for each in contests if each.unmeasured is None)
    rows = [[x.key, ", ".join(f"{name} {x.speeds[name]:.2f}×" for name in x.ranking.fastest_first)] for x in measured]
    print_table(("calls", "routes in the order that auto takes them, with their speeds"), rows, text_columns=2)
    say()
    served = {route for each in contests for route in each.routes}
    for route, why in {route: why for each in contests[::-1] for route, why in each.absent.items()}.items():
        if route not in served and not route.startswith("cpu"):
            say(f"Absent: {route}, as {why}.")
    for each in contests:
        if each.unmeasured is not None:
            say(f"Not measured: {each.key}, as {each.unmeasured}.")
        for route, why in each.rejected.items():
            say(f"REJECTED: {route}, for {each.key}: {why}")
    return any({HOPPER, TRITON} & each.rejected.keys() for each in contests)
