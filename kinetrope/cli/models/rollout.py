"""`kinetrope rollout`."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from kinetrope.cli import options
from kinetrope.cli.display import progress_bar
from kinetrope.cli.models.writing import exiting_on_sigterm, write_video


def rollout(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A folder, or a hub name such as Overworld/Waypoint-1.5-1B.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .mp4 to write.")],
    image: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The picture to start from. Its centre is cut to 16:9.")
    ] = None,
    controls: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help='A line for each step, such as {"button": ["W"], "mouse": [0.2, 0]}.'),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=10**9, help="Of 4 frames each; by default as many as --controls has."),
    ] = None,
    seed: options.NoiseSeed = 0,
    random_weights: options.RandomWeights = False,
    taehv: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The autoencoder's folder or hub name; by default the config's ae_uri."),
    ] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    force: options.Force = False,
    quant: options.Quant = None,
    kv: options.Kv = None,
) -> None:
    """Play a Waypoint world into a video. It starts from a picture, and follows a file of controls."""
    if steps is None and controls is None:
        raise ValueError("say how long to run, with --steps or --controls")
    if random_weights and taehv:
        raise ValueError("--random-weights loads no autoencoder, so it does not go with --taehv")
    from kinetrope.media import VideoWriter, read_picture

    picture = None if image is None else read_picture(image)

    from kinetrope._checks import choose_device
    from kinetrope.models import TAEHV, Waypoint
    from kinetrope.pipelines import WorldPool
    from kinetrope.pipelines.waypoint.controls import ControlsFile, read_controls
    from kinetrope.pipelines.waypoint.rollout import check_rings_fit, choose_config, random_parts, roll_out

    moves = ControlsFile() if controls is None else read_controls(controls)
    where: dict[str, Any] = {"device": choose_device(device)}
    where["dtype"] = options.choose_dtype(dtype, where["device"])
    storage = options.choose_storage(quant, kv, **where)
    config = choose_config(model, random_weights, revision)
    moves.check_buttons(config.n_buttons)
    video = VideoWriter(out, overwrite=force, fps=config.inference_fps)
    steps = steps or moves.steps
    if 0 < moves.steps < steps:
        print(f"{controls} ends after step {moves.steps} of {steps}: the rest are idle.", file=sys.stderr)

    with exiting_on_sigterm(), progress_bar(steps) as update:
        update("loading", 0)
        if random_weights:
            network, autoencoder = random_parts(config, seed, quant, **where)
        else:
            check_rings_fit(config, storage, **where)
            autoencoder = TAEHV.from_pretrained(taehv or config.ae_uri, **where)  # the small one first, to fail early
            network = Waypoint.from_pretrained(model, revision=revision, quant=quant, **where)
        pool = WorldPool(network, autoencoder, storage=storage)
        report = write_video(video, roll_out(pool, picture, islice(moves, steps), seed), update)
    print(report)
