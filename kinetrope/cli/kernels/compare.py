"""`kinetrope compare`."""

from pathlib import Path
from typing import Annotated

import typer

from kinetrope.bench.peers import EAGER
from kinetrope.cli import options
from kinetrope.cli.display import as_markdown, duration, print_records, printable, say


def compare(
    context: typer.Context,
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="Saved by bench --out.", show_default=False)],
    new: Annotated[Path, typer.Argument(metavar="NEW.json", show_default=False)],
    markdown: options.Markdown = False,
) -> None:
    """Compare two saved runs of bench. Exits with 1 if a case is slower beyond the noise, or fails."""
    from kinetrope.bench.results import compare_runs, load

    context.with_resource(as_markdown(markdown))
    before, after = load(old), load(new)
    changes, dropped, added = compare_runs(before, after)
    say(f"old: {printable(before.machine)}\nnew: {printable(after.machine)}\n")
    rows, theirs = [], any(case.function for case in (*before.cases, *after.cases))
    for change in changes:
        both = {"old": change.old, "new": change.new}
        row = {"function": " → ".join(dict.fromkeys(case.subject for case in both.values()))} if theirs else {}
        row |= {"op": change.new.op, "case": change.new.name, "dtype": change.new.dtype}
        for heading, case in both.items():
            untimed = "failed" if case.failure else "absent"
            row[heading] = duration(case.timing.median_us) if case.subject in case.timings else untimed
        for heading, ratio in (("change", change.ratio()), ("eager's change", change.ratio(EAGER))):
            row[heading] = "" if ratio is None else f"{ratio - 1:+.0%}"
        verdict = change.verdict.upper() if change.is_regression else change.verdict
        rows.append(row | {"noise": f"{change.noise:.0%}", "": verdict})
    print_records(rows, text_columns=3 + theirs)
    say()
    for path, cases in ((old, dropped), (new, added)):
        if cases:
            say(printable(f"Only in {path}: {', '.join(dict.fromkeys(case.id for case in cases))}"))
    failed = [case for case in added if case.failure]
    for case in failed:
        say(printable(f"FAILED: {case.id}, {case.dtype}: {case.failure}"))
    worse, total = sum(change.is_regression for change in changes), len(changes)
    say(f"{worse} of {total} cases got worse." if worse else f"None of {total} cases is slower beyond the noise.")
    raise typer.Exit(1 if worse or failed else 0)
