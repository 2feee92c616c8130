"""`kinetrope tune`."""

from functools import partial
from typing import Annotated

import typer

from kinetrope._files import check_writable
from kinetrope.cli import options
from kinetrope.cli.display import print_table, progress_bar


def tune(
    ops: options.Ops = None,
    shapes: options.Shapes = None,
    settings: options.Settings = None,
    device: options.Device = None,
    force: Annotated[bool, typer.Option("--force", help="Sweep again what the file already holds.")] = False,
    file: options.Cases = None,
) -> None:
    """Try other tile sizes on your GPU. The verified winners are saved for the 16-bit kernels to use."""
    options.require_triton("tune")
    cases = options.choose_cases(ops, shapes, settings, file=file)
    from kinetrope._checks import choose_device
    from kinetrope.bench import tune as tuner
    from kinetrope.bench.machine import describe

    where = choose_device(device)
    target, path = tuner.prepare(where)
    check_writable(path, overwrite=True)
    sweeps = tuner.plan_sweeps([case.real for case in cases], target)
    sweeps = sweeps if force else tuner.unsaved(sweeps, target)
    if not sweeps:
        return print(f"{path} already has tiles for these cases. Pass --force to sweep them again.")
    outcomes = []
    with (
        progress_bar(sum((len(sweep.candidates) - 1) * len(sweep.workloads) for sweep in sweeps)) as update,
        tuner.compiling_ahead(where) as compile_ahead,
    ):
        for sweep in sweeps:
            compile_ahead(sweep)
            outcomes.append(tuner.run_sweep(sweep, where, partial(update, sweep.key, 1)))
            tuner.save(outcomes[-1], target)

    print(f"{describe(where)}\n")
    rows = [
        [
            each.key,
            " ".join(f"{name}={value}" for name, value in each.tile._asdict().items()),
            f"{each.gain:.2f}×",
            str(len(each.rejected)),
        ]
        for each in outcomes
    ]
    print_table(("kernel", "tile", "over the built-in tile", "tiles rejected"), rows, text_columns=2)
    print(f"\nSaved in {path}. Delete it to return to the built-in tiles.")
