"""The options that several commands share."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import torch

    from kinetrope.verify.cases import Case
    from kinetrope.verify.user_functions import UserFunction

Ops = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OP]...", help="Such as rope or ring_attention; all by default.", show_default=False),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shapes", metavar="MODEL", help="Only this model's cases, such as waypoint or waypoint/360p. Repeatable."
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Your own size, such as tokens=4096. Repeatable."),
]
Dtypes = Annotated[
    list[str] | None, typer.Option("--dtype", metavar="DTYPE", help="float32, float16 or bfloat16. Repeatable.")
]
Dtype = Annotated[
    str | None,
    typer.Option(
        "--dtype", metavar="DTYPE", help="float32, float16 or bfloat16; by default bfloat16 on a GPU, else float32."
    ),
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N; the GPU by default, if there is one."),
]
Revision = Annotated[str | None, typer.Option(metavar="NAME", help="A branch, tag or commit of the model on the hub.")]
Quant = Annotated[
    str | None, typer.Option("--quant", metavar="BITS", help="int8 or fp8: hold and multiply the weights in 8 bits.")
]
Kv = Annotated[
    str | None, typer.Option("--kv", metavar="BITS", help="int8 or fp8: hold past keys and values in 8 bits.")
]
Cases = Annotated[
    Path | None, typer.Option("--cases", metavar="FILE", help="Your model's calls, as kinetrope.record saved them.")
]
With = Annotated[
    list[str] | None,
    typer.Option("--with", metavar="MODULE:FUNCTION", help="Your own function, with the op's arguments. Repeatable."),
]
Markdown = Annotated[bool, typer.Option("--markdown", help="Print Markdown, to paste into a pull request.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
Summary = Annotated[bool, typer.Option("--summary/--long", help="Print a few lines, or a row for each case.")]
NoiseSeed = Annotated[
    int, typer.Option(metavar="N", min=0, max=2**63 - 1, help="For the noise, and for random weights.")
]
RandomWeights = Annotated[
    bool, typer.Option("--random-weights", help="Download nothing. The frames are noise, at the real speed.")
]
Force = Annotated[bool, typer.Option("--force", help="Replace output files that exist.")]

DTYPES = ("float32", "float16", "bfloat16")
_SHORT_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def words(values: Sequence[str] | None) -> list[str]:
    """A repeatable option's values, whether it was repeated or took a list with commas."""
    return list(dict.fromkeys(word for value in values or () for word in value.lower().replace(",", " ").split()))


def choose_dtypes(names: Sequence[str] | None, default: Sequence[str]) -> "list[torch.dtype]":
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


def choose_cases(
    ops: Sequence[str] | None,
    shapes: Sequence[str] | None,
    settings: Sequence[str] | None,
    models: bool = False,
    file: Path | None = None,
) -> "list[Case]":
    from kinetrope.verify.cases import CASES, first_of_each_op, select
    from kinetrope.verify.custom import customise

    if any(op.endswith(".json") for op in words(ops)):
        raise ValueError("--json takes no file name: it prints to standard output, which you can redirect with >")
    if file is not None:
        if shapes or settings or models:
            raise ValueError("--cases brings its own sizes: it does not go with --shapes, --set or --models")
        from kinetrope.verify.recording import load_cases

        return select(words(ops), among=load_cases(file))
    among = CASES
    if models:
        from kinetrope.bench.models import MODEL_CASES as among
    cases = select(words(ops), words(shapes), among)
    if not settings:
        return cases
    if not ops:
        raise ValueError("--set needs an op, as in: rope --set tokens=4096")
    # With no model named, each op's first case is the starting point.
    return [customise(case, settings) for case in (cases if shapes else first_of_each_op(cases))]


def choose_jobs(
    cases: "Sequence[Case]", names: Sequence[str] | None, default: Sequence[str]
) -> "list[tuple[Case, torch.dtype]]":
    """Each case in each dtype. A recorded one keeps its own, unless others are named."""
    dtypes = choose_dtypes(names, default)
    return [(case, dtype) for case in cases for dtype in ([case.dtype] if case.dtype and not names else dtypes)]


def choose_user_functions(names: Sequence[str] | None, cases: "Sequence[Case]") -> "list[UserFunction]":
    if not names:
        return []
    if len({case.op for case in cases}) > 1:
        raise ValueError(f"--with needs the one op that the function stands for, as in: adaln --with {names[0]}")
    from kinetrope.verify.user_functions import load_user_function

    return [load_user_function(name) for name in dict.fromkeys(names)]


def require_triton(command: str) -> None:
    if find_spec("triton") is None:
        raise ImportError(f"{command} runs the kernels, which need Triton 3.6 or later, on Linux: pip install triton")
