"""`kinetrope play`."""

import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from kinetrope.cli import options, ranks
from kinetrope.cli.options import hub_model, number, option


def play(
    model: Annotated[str, hub_model("Overworld/Waypoint-1.5-1B")],
    players: Annotated[int, number("How many can play at once. Others wait in line.", max=64)] = 1,
    host: Annotated[str, option("ADDRESS", "Where to listen. The default is this machine alone.")] = "127.0.0.1",
    port: Annotated[int, number("0 takes any that is free.", min=0, max=65535)] = 8000,
    token: Annotated[
        str | None,
        option("TEXT", "The secret in the link; by default a random one.", "--token", envvar="KINETROPE_TOKEN"),
    ] = None,
    idle: Annotated[int, number("The seconds without input after which a place is freed.")] = 300,
    image: Annotated[Path | None, option("FILE", "The picture for players who bring none.")] = None,
    seed: options.NoiseSeed = 0,
    random_weights: options.RandomWeights = False,
    taehv: Annotated[str | None, option("MODEL", "The autoencoder, as for rollout or video.")] = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    revision: options.Revision = None,
    quant: options.Quant = None,
    kv: options.Kv = None,
    window: options.Window = None,
    sink: options.Sink = None,
    replace_sinks: options.ReplaceSinks = False,
    move_sinks: options.MoveSinks = None,
    variant: options.Variant = None,
    wan: options.Wan = None,
    lora: options.Lora = None,
) -> None:
    """Play a Waypoint world in a browser, or steer a video there with prompts. It prints a link to open."""
    if missing := [name for name in ("av", "starlette", "uvicorn", "websockets") if find_spec(name) is None]:
        raise ImportError(f"play needs the extra of that name: pip install {' '.join(missing)}")
    if random_weights and (wan or taehv or lora):
        raise ValueError("--random-weights loads nothing, so it does not go with --lora, --wan or --taehv")
    from kinetrope.media import read_picture
    from kinetrope.pipelines.video import clip
    from kinetrope.pipelines.video.parts import WAN
    from kinetrope.pipelines.waypoint import rollout
    from kinetrope.server import PlayApp
    from kinetrope.server.app import serving
    from kinetrope.server.games import game_of

    app, picture = PlayApp(token=token, idle=idle), read_picture(image) if image and ranks.is_first() else None
    where = options.choose_placement(device, dtype)
    storage = options.choose_storage(quant, kv, **where)
    changes = options.choose_settings(window, sink, replace_sinks, move_sinks)
    common = {"seed": seed, "taehv": taehv, "revision": revision, "quant": quant, "storage": storage, **where}
    common["mesh"] = ranks.mesh_for(where["device"])
    load: Callable[[], Any]
    if clip.is_video_model(model, variant):
        if image is not None:
            raise ValueError(f"{model} starts from a prompt, so it takes no --image")
        common |= {"streams": players, "variant": variant, "wan": wan or WAN, "lora": lora}
        load = partial(clip.open_stream, model, random_weights, changes, **common)
    elif changes or wan or lora:
        raise ValueError("--window, --wan, --lora and the options for sinks are for text-to-video models")
    else:
        config = rollout.choose_config(model, random_weights, revision)
        load = partial(rollout.open_pool, model, config, players, random_weights, **common)

    def open_game() -> Any:
        return ranks.leading(game_of(load(), picture), "rehearse", "start", "step", "snapshot")

    if not ranks.is_first():
        open_game()
    with serving(app, host, port) as address:
        print(f"Open {address}/{app.token}/", flush=True)
        if host not in ("127.0.0.1", "::1", "localhost"):
            print("From another machine, browsers play it only through HTTPS or an SSH tunnel.", file=sys.stderr)
        app.load(open_game(), seed=seed)
        print("The model is ready. Ctrl-C stops the server.", file=sys.stderr)
        while app.failure is None:
            time.sleep(0.2)
        raise app.failure
