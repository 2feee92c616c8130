"""Tables and progress bars. Results go to standard output, and progress to standard error."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

_CONTROLS = "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
_PLAIN_CELL = re.compile(r"([A-Za-z0-9 ,'%±×→µ+/()-]|(?<=\w)_(?=\w)|(?<=\d)\.)*")
_MARKDOWN = ContextVar("markdown", default=False)


@contextmanager
def as_markdown(enabled: bool) -> Iterator[None]:
    """Tables become Markdown's, and other lines an indented block, which shows any text as it is."""
    token = _MARKDOWN.set(enabled)
    try:
        yield
    finally:
        _MARKDOWN.reset(token)


def say(text: object = "") -> None:
    for line in printable(text, lines=True).split("\n"):
        print(f"    {line}" if line and _MARKDOWN.get() else line)


def _markdown_cell(text: str) -> str:
    if _PLAIN_CELL.fullmatch(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}".replace("|", "\\|")


def printable(text: object, lines: bool = False) -> str:
    """With what would steer a terminal spelled out, as `\\x1b`. With `lines`, line ends and tabs are left alone."""
    controls = rf"(?![\n\t]){_CONTROLS}" if lines else _CONTROLS
    return re.sub(controls, lambda found: ascii(found[0])[1:-1], str(text))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int) -> None:
    """Columns after the first `text_columns` hold numbers. No cell is wrapped or cut, however narrow the terminal."""
    if _MARKDOWN.get():
        rule = [":--" if place < text_columns else "--:" for place in range(len(headings))]
        top, *body = ([_markdown_cell(printable(cell)) for cell in row] for row in (headings, *rows))
        return print("", *(f"| {' | '.join(row)} |" for row in (top, rule, *body)), "", sep="\n")
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for place, heading in enumerate(headings):
        table.add_column(printable(heading), justify="left" if place < text_columns else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, highlight=False, emoji=False, width=1000).print(table)


def print_records(rows: Sequence[dict[str, str]], text_columns: int) -> None:
    """A table whose rows each have their cells by heading."""
    if rows:
        print_table(list(rows[0]), [list(row.values()) for row in rows], text_columns)


@contextmanager
def progress_bar(total: int | None = None, label: str = "") -> Iterator[Callable[..., None]]:
    """Yields a function of what is being worked on, the total if it was not known, and the `steps` just finished."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Drawn only when told to: a thread that redraws would disturb the timings.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda label, total=None, steps=1: bar.update(
            task, description=printable(label), advance=steps, total=total, refresh=True
        )


def track(items: Sequence[Item], label: Callable[[Item], str]) -> Iterator[Item]:
    with progress_bar(len(items)) as update:
        for number, item in enumerate(items):
            update(label(item), steps=number > 0)
            yield item


def duration(microseconds: float) -> str:
    unit, scale = ("µs", 1) if microseconds < 1e3 else ("ms", 1e3) if microseconds < 1e6 else ("s", 1e6)
    value = microseconds / scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def size(count: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"
