"""`kinetrope rollout`."""

import sys
from itertools import islice
from pathlib import Path
from typing import Annotated

from kinetrope.cli import options, ranks
from kinetrope.cli.display import progress_bar
from kinetrope.cli.models.writing import write_video
from kinetrope.cli.options import hub_model, number, option


def rollout(
    model: Annotated[str, hub_model("Overworld/Waypoint-1.5-1B")],
    out: Annotated[Path, option("FILE", "The .mp4 to write.")],
    image: Annotated[Path | None, option("FILE", "The picture to start from. Its centre is cut to 16:9.")] = None,
    controls: Annotated[
        Path | None, option("FILE", 'A line for each step, such as {"button": ["W"], "mouse": [0.2, 0]}.')
    ] = None,
    steps: Annotated[int | None, number("Of 4 frames each; by default as many as --controls has.", max=10**9)] = None,
    seed: options.NoiseSeed = 0,
    random_weights: options.RandomWeights = False,
    taehv: Annotated[
        str | None, option("MODEL", "The autoencoder's folder or hub name; by default the config's ae_uri.")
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

    picture = None if image is None else ranks.from_first(lambda: read_picture(image))

    from kinetrope.pipelines.waypoint.controls import ControlsFile, read_controls
    from kinetrope.pipelines.waypoint.rollout import choose_config, open_pool, roll_out

    moves = ControlsFile() if controls is None else ranks.from_first(lambda: read_controls(controls))
    where = options.choose_placement(device, dtype)
    storage = options.choose_storage(quant, kv, **where)
    config = choose_config(model, random_weights, revision)
    moves.check_buttons(config.n_buttons)
    video = VideoWriter(out, overwrite=force, fps=config.inference_fps) if ranks.is_first() else None
    steps = steps or moves.steps
    if 0 < moves.steps < steps:
        print(f"{controls} ends after step {moves.steps} of {steps}: the rest are idle.", file=sys.stderr)

    with progress_bar(steps, "loading") as update:
        parts = {"seed": seed, "taehv": taehv, "revision": revision, "quant": quant, "storage": storage, **where}
        pool = open_pool(model, config, 1, random_weights, mesh=ranks.mesh_for(where["device"]), **parts)
        report = write_video(video, roll_out(pool, picture, islice(moves, steps), seed), update)
    print(report)
