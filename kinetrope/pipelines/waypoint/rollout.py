"""From a model's name, a picture and controls to the frames of one world."""

from collections.abc import Iterable, Iterator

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


def random_pool(
    config: WaypointConfig,
    seed: int,
    device: torch.device,
    dtype: torch.dtype,
    quant: str | None = None,
    storage: torch.dtype | None = None,
) -> WorldPool:
    with seeded(seed, device):
        taehv = TAEHV(latent_channels=config.channels, device=device, dtype=dtype)
        return WorldPool(Waypoint(config, device=device, dtype=dtype, quant=quant), taehv, storage=storage)


def pretrained_pool(
    name: str,
    revision: str | None,
    taehv_name: str,
    device: torch.device,
    dtype: torch.dtype,
    quant: str | None = None,
    storage: torch.dtype | None = None,
) -> WorldPool:
    rings = Waypoint(choose_config(name, False, revision), device="meta", dtype=dtype).new_state(storage=storage)
    check_fits("the config's windows", rings.nbytes, device)  # before the weights are downloaded
    taehv = TAEHV.from_pretrained(taehv_name, device=device, dtype=dtype)  # the small one first, to fail early
    model = Waypoint.from_pretrained(name, device=device, dtype=dtype, revision=revision, quant=quant)
    return WorldPool(model, taehv, storage=storage)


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
