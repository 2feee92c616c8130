"""The `kinetrope` command: arguments and printing. Commands import torch only once they run, to keep help quick."""

import sys

import typer

from kinetrope.cli import bench, compare, encode, inspect, rollout, tune, verify

app = typer.Typer(
    help="Triton kernels for streaming world models, video diffusion transformers and vision encoders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    verify.verify,
    bench.bench,
    compare.compare,
    inspect.inspect,
    tune.tune,
    rollout.rollout,
    encode.encode,
):
    app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    run(app, "kinetrope", arguments)


def run(commands: typer.Typer, name: str, arguments: list[str] | None = None) -> None:
    """Exits with 1 when a check fails, and with 2 and one line when the input is at fault."""
    try:
        commands(arguments, prog_name=name)
    except (ValueError, OSError, ImportError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        print(f"kinetrope: {cause}", file=sys.stderr)
        sys.exit(2)
