"""From a model's name and timed prompts to the frames of one video."""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from kinetrope.models import TAEHV, CausalWan, CausalWanConfig
from kinetrope.models.building import seeded
from kinetrope.models.causal_wan.config import VideoSettings
from kinetrope.models.causal_wan.releases import find_release
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.pipelines.noise import draw_noise
from kinetrope.pipelines.video.stream import VideoStream, find_published


def choose_release(
    name: str, variant: str | None, revision: str | None, random_weights: bool, **changes: Any
) -> tuple[CausalWanConfig, VideoSettings]:
    """With random weights, a folder needs nothing but a config.json."""
    checkpoint = Checkpoint(name, revision)
    if random_weights and checkpoint.is_folder and find_release(checkpoint, variant) is None:
        checkpoint.path("config.json")
        variant = "self-forcing"
    elif random_weights and not checkpoint.is_folder and (release := find_release(checkpoint, variant)):
        checkpoint = Checkpoint(release.hub_name)  # which has no config to download
    return find_published(checkpoint, variant, **changes)


def random_parts(
    config: CausalWanConfig, prompts: Sequence[str], seed: int, quant: str | None, **where: Any
) -> tuple[CausalWan, TAEHV, list[Tensor]]:
    """A model, a decoder, and for each prompt a context that depends on its text alone."""
    with seeded(seed, where["device"]):
        taehv = TAEHV(latent_channels=config.out_dim, patch_size=1, **where)
        model = CausalWan(config, quant=quant, **where)
    shape = (1, config.text_len, config.text_dim)
    return model, taehv, [draw_noise(zlib.crc32(os.fsencode(text)), 0, shape, model.device) for text in prompts]


def chunk_starts(settings: VideoSettings, frames: int) -> list[int]:
    """The first frame of each chunk of a video of this many."""
    return [0, *range(4 * settings.chunk_frames - 3, frames, 4 * settings.chunk_frames)]


def play(stream: VideoStream, contexts: dict[int, Tensor], frames: int) -> Iterator[NDArray[np.uint8]]:
    """Each chunk's `[T,H,W,3]`, up to `frames` in all. `contexts` has a prompt for the first frame of some chunks."""
    for start in chunk_starts(stream.settings, frames):
        if start in contexts:
            stream.set_prompt(contexts[start].to(stream.model.device))
        yield next(stream)[0, : frames - start].cpu().numpy()
