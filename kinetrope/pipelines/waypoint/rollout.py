"""From a model's name, a picture and controls to the frames of one world."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kinetrope.media import fit_picture
from kinetrope.models import TAEHV, Waypoint, WaypointConfig, shard
from kinetrope.models.building import check_fits, seeded
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.configs import published_config
from kinetrope.models.waypoint.config import PUBLISHED, config_of
from kinetrope.pipelines.waypoint.controls import CtrlInput
from kinetrope.pipelines.waypoint.pool import WorldPool


def choose_config(name: str, random_weights: bool, revision: str | None = None) -> WaypointConfig:
    if random_weights and (config := published_config(name, PUBLISHED, "config.yaml")):
        return config
    return config_of(Checkpoint(name, revision))


def open_pool(name: str, config: WaypointConfig, capacity: int, random_weights: bool, **options: Any) -> WorldPool:
    """`options` are named as in `VideoStream.from_pretrained`. Rings that cannot fit are refused before a download."""
    where, storage, mesh = {"device": options["device"], "dtype": options["dtype"]}, options["storage"], options["mesh"]
    rings = Waypoint(config, device="meta", dtype=where["dtype"]).new_state(capacity, storage=storage)
    check_fits("the config's windows", rings.nbytes // (1 if mesh is None else mesh.size()), where["device"])
    if random_weights:
        with seeded(options["seed"], where["device"]):
            autoencoder = TAEHV(latent_channels=config.channels, **where)
            model = Waypoint(config, quant=options["quant"], **where)
        model = model if mesh is None else shard(model, mesh, "tokens")
    else:
        autoencoder = TAEHV.from_pretrained(options["taehv"] or config.ae_uri, **where)  # small, so it fails early
        revision, quant = options["revision"], options["quant"]
        model = Waypoint.from_pretrained(name, revision=revision, quant=quant, mesh=mesh, split="tokens", **where)
    return WorldPool(model, autoencoder, capacity, storage=storage)


def roll_out(
    pool: WorldPool, picture: NDArray[np.uint8] | None, controls: Iterable[CtrlInput], seed: int
) -> Iterator[NDArray[np.uint8]]:
    """The frames `[4, H, W, 3]` that follow a picture of any shape, for each control. The world stays open."""
    world = pool.open(seed)
    shown: list[Tensor] = []
    if picture is not None:
        pool.prime([world], [fit_picture(picture, pool.frame_size)])
    for control in controls:
        # Fetched before the commit pass is queued, so that a GPU runs that while the caller writes them.
        pool.step([world], [control], on_frames=lambda frames: shown.append(frames[0].cpu()))
        yield shown.pop().numpy()
