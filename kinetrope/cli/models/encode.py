"""`kinetrope encode`."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import typer

from kinetrope._files import check_writable
from kinetrope.cli import options
from kinetrope.cli.display import print_table, printable, progress_bar, track
from kinetrope.cli.options import flag, hub_model, number, option


def encode(
    model: Annotated[str, hub_model("meta-models/Muse-Glimmer-30B")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Pictures and videos.")],
    out: Annotated[Path, option("FILE", "The .safetensors file to write.")],
    project: Annotated[bool, flag("--project", "Save what the language model receives, after its projection.")] = False,
    position_order: Annotated[str, option("ORDER", "reference, as the model was trained, or raster.")] = "reference",
    max_tokens: Annotated[int | None, number("For each picture; by default the checkpoint's cap, or 4096.")] = None,
    random_weights: Annotated[
        bool, flag("--random-weights", "Download nothing. The tokens are noise, at the real speed.")
    ] = False,
    seed: Annotated[int, number("For random weights.", min=0, max=2**63 - 1)] = 0,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    force: options.Force = False,
) -> None:
    """Turn pictures and videos into tokens. The model is the vision encoder of Muse Spark or Muse Glimmer."""
    if out.suffix != ".safetensors":
        raise ValueError(f"cannot write {out}: the name must end in .safetensors")
    check_writable(out, force)

    from kinetrope.models import NaViT
    from kinetrope.models.building import seeded
    from kinetrope.pipelines import navit

    where = options.choose_placement(device, dtype)
    preprocessor = navit.read_preprocessor(model, random_weights, revision)
    preprocessor = replace(preprocessor, max_image_tokens=max_tokens or preprocessor.max_image_tokens)
    changes: dict[str, Any] = {"position_order": position_order, "projection": project}
    config = replace(preprocessor.config, **changes)
    with TemporaryFile(dir=out.resolve().parent) as waiting:
        # All are read first, so that a bad file costs no download of weights.
        pixels = navit.PixelSpool(waiting, preprocessor, track(files, str))
        with progress_bar(1, "loading"):
            if random_weights:
                with seeded(seed, where["device"]):
                    encoder = NaViT(config, **where)
            else:
                encoder = NaViT.from_pretrained(model, revision=revision, **changes, **where)
        tokens = (part for _, part in zip(track(files, str), navit.encode_pixels(encoder, pixels), strict=True))
        width = navit.save_tokens(out, pixels, tokens, force)

    counts = [config.count_tokens(shape) for _, shape in pixels.shapes]
    rows = [
        [typer.format_filename(file), str(shape[0] if len(shape) == 4 else 1), f"{shape[-1]}×{shape[-2]}", str(count)]
        for (file, shape), count in zip(pixels.shapes, counts, strict=True)
    ]
    print_table(("file", "frames", "resized to", "tokens"), rows, text_columns=1)
    note = ", from random weights" if random_weights else ""
    print(f"Wrote {sum(counts)} tokens of width {width} to {printable(out)}{note}.")
