"""From a model's name and timed prompts to the frames of one video."""

import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kinetrope.models import TAEHV, CausalWan, CausalWanConfig, shard
from kinetrope.models.building import seeded
from kinetrope.models.causal_wan.config import VideoSettings
from kinetrope.models.causal_wan.releases import find_release
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.pipelines.noise import draw_noise
from kinetrope.pipelines.video.stream import Encode, VideoStream, check_cache_fits, find_published


def is_video_model(name: str, variant: str | None) -> bool:
    """Rather than Waypoint, whose config is a config.yaml."""
    checkpoint = Checkpoint(name)
    has_json = checkpoint.holds("config.json") and not checkpoint.holds("config.yaml")
    return has_json or find_release(checkpoint, variant) is not None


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
    config: CausalWanConfig, seed: int, quant: str | None, mesh: Any, **where: Any
) -> tuple[CausalWan, TAEHV, Encode]:
    """A model, a decoder, and a text encoder whose context for a prompt depends on its text alone."""
    with seeded(seed, where["device"]):
        taehv = TAEHV(latent_channels=config.out_dim, patch_size=1, **where)
        model = CausalWan(config, quant=quant, **where)
    model = model if mesh is None else shard(model, mesh, "tokens")

    def encode(prompts: Sequence[str], length: int) -> Tensor:
        seeds = [zlib.crc32(os.fsencode(text)) for text in prompts]
        return torch.stack([draw_noise(each, 0, (length, config.text_dim), model.device) for each in seeds])

    return model, taehv, encode


def open_stream(name: str, random_weights: bool, changes: dict[str, Any], **options: Any) -> VideoStream:
    """One that keeps its text encoder. `options` are those of `VideoStream.from_pretrained`."""
    if not random_weights:
        return VideoStream.from_pretrained(name, split="tokens", **options, **changes)
    config, settings = choose_release(name, options["variant"], options["revision"], random_weights, **changes)
    where, streams, storage = {key: options[key] for key in ("device", "dtype")}, options["streams"], options["storage"]
    check_cache_fits(config, streams, storage, options["mesh"], **where)
    model, taehv, encode = random_parts(config, options["seed"], options["quant"], options["mesh"], **where)
    return VideoStream(model, settings, text_encoder=encode, decoder=taehv, streams=streams, storage=storage)


def chunk_starts(settings: VideoSettings, frames: int) -> list[int]:
    """The first frame of each chunk of a video of this many."""
    return [0, *range(4 * settings.chunk_frames - 3, frames, 4 * settings.chunk_frames)]


def play(stream: VideoStream, contexts: dict[int, Tensor], frames: int) -> Iterator[NDArray[np.uint8]]:
    """Each chunk's `[T,H,W,3]`, up to `frames` in all. `contexts` has a prompt for the first frame of some chunks."""
    for start in chunk_starts(stream.settings, frames):
        if start in contexts:
            stream.set_prompt(contexts[start].to(stream.model.device))
        yield next(stream)[0, : frames - start].cpu().numpy()
