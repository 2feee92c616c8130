"""The `kinetrope` command: arguments and printing. Commands import torch only once they run, to keep help quick."""

import io
import re
import sys
from contextlib import nullcontext
from typing import Annotated

import typer

import kinetrope
from kinetrope.cli import ranks
from kinetrope.cli.display import printable
from kinetrope.cli.kernels import bench, compare, info, inspect, profile, tune, verify
from kinetrope.cli.models import adaln_cache, encode, generate, play, rollout, video
from kinetrope.cli.options import flag

_INTERRUPTED = 130  # the status that typer turns Ctrl-C into

app = typer.Typer(
    help="Triton kernels for streaming world models, video diffusion transformers and vision encoders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _module in (info, verify, bench, compare, profile, inspect, tune, play, rollout, video, encode, generate):
    _name = _module.__name__.rpartition(".")[2]
    app.command(cls=video.VideoCommand if _module is video else None)(getattr(_module, _name))
app.add_typer(adaln_cache.app, name="adaln-cache")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, flag("--version", "Show the version and exit.")] = False) -> None:
    if version:
        print(f"kinetrope {kinetrope.__version__}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    run(app, "kinetrope", arguments)


def run(commands: typer.Typer, name: str, arguments: list[str] | None = None) -> None:
    """Exits with 1 when a check fails, and with 2 and one line when the input is at fault."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # so that a name which its encoding lacks does not end a finished run
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        can_split = {"play", "rollout", "video"} & set((arguments or sys.argv[1:])[:1])
        with ranks.together(_cause) if can_split else nullcontext():
            commands(arguments, prog_name=name)
    except SystemExit as stop:
        if stop.code == _INTERRUPTED:
            print("kinetrope: interrupted", file=sys.stderr)
        raise
    except Exception as error:
        if (cause := _cause(error)) is None:
            raise
        print(f"kinetrope: {printable(cause, lines=True)}", file=sys.stderr)
        sys.exit(2)


def _cause(error: Exception) -> str | None:
    """None for a fault of ours, which deserves its traceback."""
    if isinstance(error, FileExistsError) and error.errno:
        return f"{error.filename} appeared while this ran: choose another name, or pass --force to replace it"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | ImportError):
        return str(error)
    # torch's CPU allocator has no class of its own.
    if isinstance(error, MemoryError) or re.search("can't allocate memory|out of memory", str(error)):
        return "out of memory: try smaller sizes, or --dtype bfloat16"
    return None
