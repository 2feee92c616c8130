"""Encoding many files with bounded memory, and saving their tokens."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from kinetrope._files import check_writable, replacing
from kinetrope.models.building import seeded
from kinetrope.models.configs import published_config
from kinetrope.models.navit.config import NaViTConfig
from kinetrope.models.navit.encoder import NaViT
from kinetrope.pipelines.navit.preprocessing import NaViTPreprocessor, normalise

BATCH_TOKENS = 4096  # one picture at the cap

_PUBLISHED = {
    "meta-models/Muse-Spark-Open-816B-A42B": NaViTConfig(),
    "meta-models/Muse-Glimmer-30B": NaViTConfig(text_hidden_size=6656),
}


def read_preprocessor(name: str, random_weights: bool, revision: str | None) -> NaViTPreprocessor:
    if random_weights and (config := published_config(name, _PUBLISHED)):
        return NaViTPreprocessor(config)
    return NaViTPreprocessor.from_pretrained(name, revision=revision)


def random_model(config: NaViTConfig, seed: int, device: torch.device, dtype: torch.dtype | None) -> NaViT:
    with seeded(seed, device):
        return NaViT(config, device=device, dtype=dtype)


def encode_pixels(model: NaViT, pixels: Sequence[Tensor]) -> Iterator[Tensor]:
    """The tokens of each uint8 image or clip, on the CPU; projected, if the model has the projection."""
    for batch in _batches(pixels, model.config):
        tokens = model([normalise(vision.to(model.device)) for vision in batch])
        tokens = model.project(tokens) if model.config.projection else tokens
        yield from tokens.cpu().split([model.config.count_tokens(vision.shape) for vision in batch])


def save_tokens(
    path: Path, files: Sequence[Path], tokens: Sequence[Tensor], grids: Sequence[Sequence[int]], overwrite: bool
) -> None:
    tensors = {
        "tokens": torch.cat(list(tokens)),
        "counts": torch.tensor([len(part) for part in tokens]),
        "grid_thw": torch.tensor(grids),
    }
    with replacing(path) as temporary:
        temporary.write_bytes(save(tensors, {"files": json.dumps([str(file) for file in files])}))
        check_writable(path, overwrite)  # another run may have taken the name meanwhile


def _batches(pixels: Sequence[Tensor], config: NaViTConfig) -> Iterator[list[Tensor]]:
    batch: list[Tensor] = []
    total = 0
    for vision in pixels:
        count = config.count_tokens(vision.shape)
        if batch and total + count > BATCH_TOKENS:
            yield batch
            batch, total = [], 0
        batch.append(vision)
        total += count
    yield batch
