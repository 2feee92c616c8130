"""From a model's name, a picture and controls to the frames of one world."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kinetrope.media import fit_picture
from kinetrope.models import TAEHV, Waypoint, WaypointConfig
from kinetrope.models.building import check_fits, seeded
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.configs import published_config
from kinetrope.models.waypoint.config import PUBLISHED, config_of
from kinetrope.pipelines.waypoint.inputs import CtrlInput
from kinetrope.pipelines.waypoint.pool import WorldPool


def choose_config(name: str, random_weights: bool, revision: str | None = None) -> WaypointConfig:
    if random_weights and (config := published_config(name, PUBLISHED, "config.yaml")):
        return config
    return config_of(Checkpoint(name, revision))


def random_parts(config: WaypointConfig, seed: int, quant: str | None, **where: Any) -> tuple[Waypoint, TAEHV]:
    """`where` is a device and a dtype."""
    with seeded(seed, where["device"]):
        taehv = TAEHV(latent_channels=config.channels, **where)
        return Waypoint(config, quant=quant, **where), taehv


def check_rings_fit(
    config: WaypointConfig, storage: torch.dtype | None, device: torch.device, dtype: torch.dtype
) -> None:
    """Before the weights are downloaded."""
    state = Waypoint(config, device="meta", dtype=dtype).new_state(storage=storage)
    check_fits("the config's windows", state.nbytes, device)


def roll_out(
    pool: WorldPool, picture: NDArray[np.uint8] | None, controls: Iterable[CtrlInput], seed: int
) -> Iterator[NDArray[np.uint8]]:
    """The frames `[4, H, W, 3]` that follow a picture of any shape, for each control."""
    world = pool.open(seed)
    shown: list[torch.Tensor] = []
    try:
        if picture is not None:
            pool.prime([world], [fit_picture(picture, pool.frame_size)])
        for control in controls:
            # Fetched before the commit pass is queued, so that a GPU runs that while the caller writes them.
            pool.step([world], [control], on_frames=lambda frames: shown.append(frames[0].cpu()))
            yield shown.pop().numpy()
    finally:
        pool.close(world)
