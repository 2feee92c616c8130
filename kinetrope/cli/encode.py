"""`kinetrope encode`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from kinetrope._files import check_writable
from kinetrope.cli import options
from kinetrope.cli.display import print_table, progress_bar, track


def encode(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, or a hub name such as meta-models/Muse-Glimmer-30B.")
    ],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Pictures and videos.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .safetensors file to write.")],
    project: Annotated[
        bool, typer.Option("--project", help="Save what the language model receives, after its projection.")
    ] = False,
    position_order: Annotated[
        str, typer.Option(metavar="ORDER", help="reference, as the model was trained, or raster.")
    ] = "reference",
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="For each picture; by default the checkpoint's cap, or 4096.")
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Download nothing. The tokens are noise, at the real speed.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**63 - 1, help="For random weights.")] = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    force: options.Force = False,
) -> None:
    """Turn pictures and videos into tokens. The model is the vision encoder of Muse Spark or Muse Glimmer."""
    if out.suffix != ".safetensors":
        raise ValueError(f"cannot write {out}: the name must end in .safetensors")
    check_writable(out, force)

    from kinetrope._checks import choose_device
    from kinetrope.models.navit import NaViT
    from kinetrope.pipelines.navit.encoding import encode_pixels, random_model, read_preprocessor, save_tokens

    where = choose_device(device)
    precision = options.choose_dtype(dtype, where)
    preprocessor = read_preprocessor(model, random_weights, revision)
    preprocessor = replace(preprocessor, max_image_tokens=max_tokens or preprocessor.max_image_tokens)
    config = replace(preprocessor.config, position_order=position_order, projection=project)
    # All are read first, so that a bad file costs no download of weights.
    pixels = [preprocessor.pixels(file) for file in track(files, str)]

    tokens = []
    with progress_bar(len(files)) as update:
        update("loading", 0)
        if random_weights:
            encoder = random_model(config, seed, where, precision)
        else:
            encoder = NaViT.from_pretrained(
                model,
                device=where,
                dtype=precision,
                revision=revision,
                position_order=position_order,
                projection=project,
            )
        update("encoding", 0)
        for part in encode_pixels(encoder, pixels):
            tokens.append(part)
            update("encoding", 1)
    save_tokens(out, files, tokens, [config.grid(vision.shape) for vision in pixels], force)

    rows = [
        [
            typer.format_filename(file),
            str(len(x) if x.dim() == 4 else 1),
            f"{x.shape[-1]}×{x.shape[-2]}",
            str(len(part)),
        ]
        for file, x, part in zip(files, pixels, tokens, strict=True)
    ]
    print_table(("file", "frames", "resized to", "tokens"), rows, text_columns=1)
    note = ", from random weights" if random_weights else ""
    print(f"Wrote {sum(map(len, tokens))} tokens of width {tokens[0].shape[1]} to {out}{note}.")
