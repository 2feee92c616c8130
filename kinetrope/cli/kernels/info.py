"""`kinetrope info`."""

from dataclasses import asdict

from kinetrope.cli import options
from kinetrope.cli.display import print_table


def info(device: options.Device = None, json: options.Json = False) -> None:
    """Show the versions, the device and each op's route."""
    from kinetrope._checks import choose_device
    from kinetrope.verify.machine import describe, extras
    from kinetrope.verify.survey import routes, routes_are_tuned

    where = choose_device(device)
    found, tuned = routes(where), routes_are_tuned(where)
    if json:
        ops = [asdict(each) for each in found]
        return print(describe(where).report("info", extras=extras(), ops=ops, routes_are_tuned=tuned), end="")
    print(describe(where), end="\n\n")
    rows = [(each.op, each.route or "", each.runs, each.why) for each in found]
    print_table(("op", "route", "runs", "why"), rows, text_columns=4)
    if tuned is False:
        print("\nThe routes have not been measured on this card. Run `kinetrope tune --routes` to get the fastest.")
    print()
    packages = [(name, held or f'absent: run pip install ".[{name}]" in a clone') for name, held in extras().items()]
    print_table(("extra", "package"), packages, text_columns=2)
