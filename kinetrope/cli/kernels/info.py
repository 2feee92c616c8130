"""`kinetrope info`."""

from kinetrope.cli import options
from kinetrope.cli.display import print_records, print_table


def info(device: options.Device = None, json: options.Json = False) -> None:
    """Show the versions, the device and each op's route."""
    from kinetrope._checks import choose_device
    from kinetrope.verify.machine import describe, extras
    from kinetrope.verify.survey import routes, routes_are_tuned

    where = choose_device(device)
    found, tuned = routes(where), routes_are_tuned(where)
    if json:
        return print(describe(where).report("info", extras=extras(), ops=found, routes_are_tuned=tuned), end="")
    print(describe(where), end="\n\n")
    print_records([each | {"route": each["route"] or ""} for each in found], text_columns=4)
    if tuned is False:
        print("\nThe routes have not been measured on this card. Run `kinetrope tune --routes` to get the fastest.")
    print()
    packages = [(name, held or f'absent: run pip install ".[{name}]" in a clone') for name, held in extras().items()]
    print_table(("extra", "package"), packages, text_columns=2)
