"""The kinds of option, and the options that several commands share."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    import torch

    from kinetrope.verify.cases import Case


def option(metavar: str, help: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, **limits)


def number(help: str, min: int = 1, max: int | None = None) -> Any:
    return option("N", help, min=min, max=max)


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def hub_model(example: str) -> Any:
    return typer.Argument(metavar="MODEL", help=f"A folder, or a hub name such as {example}.")


Ops = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OP]...", help="Such as rope or ring_attention; all by default.", show_default=False),
]
Shapes = Annotated[
    list[str] | None,
    option("MODEL", "Only this model's cases, such as waypoint or waypoint/360p. Repeatable.", "--shapes"),
]
Settings = Annotated[list[str] | None, option("NAME=VALUE", "Your own size, such as tokens=4096. Repeatable.", "--set")]
Dtypes = Annotated[list[str] | None, option("DTYPE", "float32, float16 or bfloat16. Repeatable.", "--dtype")]
Dtype = Annotated[
    str | None, option("DTYPE", "float32, float16 or bfloat16; by default bfloat16 on a GPU, else float32.", "--dtype")
]
Device = Annotated[
    str | None, option("DEVICE", "cpu, cuda or cuda:N; the GPU by default, if there is one.", "--device")
]
Revision = Annotated[str | None, option("NAME", "A branch, tag or commit of the model on the hub.")]
Quant = Annotated[str | None, option("BITS", "int8 or fp8: hold and multiply the weights in 8 bits.", "--quant")]
Kv = Annotated[str | None, option("BITS", "int8 or fp8: hold past keys and values in 8 bits.", "--kv")]
Cases = Annotated[Path | None, option("FILE", "Your model's calls, as kinetrope.record saved them.", "--cases")]
With = Annotated[
    list[str] | None, option("MODULE:FUNCTION", "Your own function, with the op's arguments. Repeatable.", "--with")
]
Inputs = Annotated[
    list[str] | None, option("INPUT", "Check on these: usual, hard ones such as large, or all.", "--inputs")
]
Markdown = Annotated[bool, flag("--markdown", "Print Markdown, to paste into a pull request.")]
Json = Annotated[bool, flag("--json", "Print JSON instead of a table.")]
Summary = Annotated[bool, flag("--summary/--long", "Print a few lines, or a row for each case.")]
NoiseSeed = Annotated[int, number("For the noise, and for random weights.", min=0, max=2**63 - 1)]
RandomWeights = Annotated[bool, flag("--random-weights", "Download nothing. The frames are noise, at the real speed.")]
Window = Annotated[int | None, number("The latent frames in view; by default the model's.")]
Sink = Annotated[int | None, number("How many of those are the video's first.", min=0)]
ReplaceSinks = Annotated[bool, flag("--replace-sinks", "At a new prompt, forget the first frames, so more can change.")]
MoveSinks = Annotated[
    bool | None,
    flag("--move-sinks/--no-move-sinks", "Keep those just before the window, as by default, or where they were."),
]
Variant = Annotated[str | None, option("NAME", "Of Causal-Forcing, such as chunkwise or framewise-2step.")]
Wan = Annotated[str | None, option("MODEL", "The diffusers pipeline that has the text encoder and the VAE.")]
Lora = Annotated[str | None, option("FILE", "A LoRA to merge: its file, or the folder that PEFT wrote.")]
Force = Annotated[bool, flag("--force", "Replace output files that exist.")]

Words = Sequence[str] | None  # what a repeatable option gives

DTYPES = ("float32", "float16", "bfloat16")
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def words(values: Words) -> list[str]:
    """A repeatable option's values, whether it was repeated or took a list with commas."""
    return list(dict.fromkeys(word for value in values or () for word in value.lower().replace(",", " ").split()))


def choose_dtypes(names: Words, default: Sequence[str]) -> "list[torch.dtype]":
    chosen = dict.fromkeys(_SHORT_DTYPES.get(name, name.removeprefix("torch.")) for name in words(names) or default)
    for name in chosen:
        if name not in DTYPES:
            raise ValueError(f"unknown dtype {name!r}. The dtypes are {', '.join(DTYPES)}")
    import torch

    return [getattr(torch, name) for name in chosen]


def choose_dtype(name: str | None, device: "torch.device") -> "torch.dtype":
    dtype, *others = choose_dtypes([name or ""], ["bfloat16" if device.type == "cuda" else "float32"])
    if others:
        raise ValueError(f"--dtype takes one dtype here, got {name}")
    return dtype


def choose_placement(device: str | None, dtype: str | None) -> dict[str, Any]:
    """The `device` and `dtype` that models take."""
    from kinetrope._checks import choose_device

    where = choose_device(device)
    return {"device": where, "dtype": choose_dtype(dtype, where)}


def choose_storage(
    quant: str | None, kv: str | None, device: "torch.device", dtype: "torch.dtype"
) -> "torch.dtype | None":
    """The rings' storage. Both options are checked here, before anything is downloaded."""
    from kinetrope.models.quantized import EIGHT_BITS_BY_NAME, eight_bits_of

    for option, name in (("--quant", quant), ("--kv", kv)):
        if name is not None and name not in EIGHT_BITS_BY_NAME:
            raise ValueError(f"{option} must be {' or '.join(EIGHT_BITS_BY_NAME)}, got {name!r}")
    eight_bits_of(quant, device, dtype)
    return eight_bits_of(kv, device, dtype)


def choose_settings(
    window: int | None, sink: int | None, replace_sinks: bool, move_sinks: bool | None
) -> dict[str, Any]:
    """The `VideoSettings` that were given."""
    given = {"window": window, "sink": sink, "keep_sinks": False if replace_sinks else None, "move_sinks": move_sinks}
    return {name: value for name, value in given.items() if value is not None}


def choose_cases(
    ops: Words, shapes: Words, settings: Words, models: bool = False, file: Path | None = None, functions: Words = None
) -> "list[Case]":
    """With `functions`, each case comes once for each."""
    from kinetrope.verify.cases import CASES, customise, first_of_each_op, select
    from kinetrope.verify.recording import load_cases
    from kinetrope.verify.user_functions import load_user_function

    if any(op.endswith(".json") for op in words(ops)):
        raise ValueError("--json takes no file name: it prints to standard output, which you can redirect with >")
    if file is not None and (settings or models):
        raise ValueError("--cases brings its own sizes: it does not go with --set or --models")
    if settings and not ops:
        raise ValueError("--set needs an op, as in: rope --set tokens=4096")
    among: Sequence[Case] = CASES if file is None else load_cases(file)
    if models:
        from kinetrope.bench.models import MODEL_CASES as among
    cases = select(words(ops), words(shapes), among)
    if settings:  # with no model named, each op's first case is the starting point
        cases = [customise(case, settings) for case in (cases if shapes else first_of_each_op(cases))]
    if functions and (models or len({case.op for case in cases}) > 1):
        raise ValueError(f"--with needs the one op that the function stands for, as in: adaln --with {functions[0]}")
    users = list(map(load_user_function, dict.fromkeys(functions or ())))
    return [replace(case, user=user) for user in users for case in cases] or cases


def choose_jobs(cases: "Sequence[Case]", names: Words, default: Sequence[str]) -> "list[tuple[Case, torch.dtype]]":
    """Each case in each dtype. A recorded one keeps its own, unless others are named."""
    dtypes = choose_dtypes(names, default)
    return [(case, dtype) for case in cases for dtype in ([case.dtype] if case.dtype and not names else dtypes)]


def require_triton(command: str) -> None:
    if find_spec("triton") is None:
        raise ImportError(f"{command} runs the kernels, which need Triton 3.6 or later, on Linux: pip install triton")
