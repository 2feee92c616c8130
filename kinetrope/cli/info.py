"""`kinetrope info`."""

from dataclasses import asdict, astuple

from kinetrope.cli import options
from kinetrope.cli.display import print_table


def info(device: options.Device = None, json: options.Json = False) -> None:
    """Show the versions, the device and each op's backend."""
    from kinetrope._checks import choose_device
    from kinetrope.bench.installation import extras, routes
    from kinetrope.bench.machine import describe

    where = choose_device(device)
    if json:
        print(describe(where).report("info", extras=extras(), ops=[asdict(route) for route in routes(where)]), end="")
        return
    print(describe(where), end="\n\n")
    print_table(("op", "runs", "why"), [astuple(route) for route in routes(where)], text_columns=3)
    print()
    rows = [(extra, found or f'absent: run pip install ".[{extra}]" in a clone') for extra, found in extras().items()]
    print_table(("extra", "package"), rows, text_columns=2)
