"""Encoding many files with bounded memory, and saving their tokens."""

import json
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from kinetrope._files import replacing
from kinetrope.models.configs import published_config
from kinetrope.models.navit.config import NaViTConfig
from kinetrope.models.navit.encoder import NaViT
from kinetrope.pipelines.navit.preprocessing import NaViTPreprocessor, normalise

BATCH_TOKENS = 4096  # one picture at the cap
_STORED_AS = {torch.int64: "I64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

_PUBLISHED = {
    "meta-models/Muse-Spark-Open-816B-A42B": NaViTConfig(),
    "meta-models/Muse-Glimmer-30B": NaViTConfig(text_hidden_size=6656),
}


def read_preprocessor(name: str, random_weights: bool, revision: str | None) -> NaViTPreprocessor:
    if random_weights and (config := published_config(name, _PUBLISHED)):
        return NaViTPreprocessor(config)
    return NaViTPreprocessor.from_pretrained(name, revision=revision)


class PixelSpool:
    """Resized pictures and clips that wait in a file, so that memory holds one at a time and each is decoded once."""

    def __init__(self, file: IO[bytes], preprocessor: NaViTPreprocessor, paths: Iterable[Path]) -> None:
        self._file, self.config = file, preprocessor.config
        self.shapes: list[tuple[Path, torch.Size]] = []
        for path in paths:
            pixels = preprocessor.pixels(path)
            file.write(pixels.contiguous().numpy().data)
            self.shapes.append((path, pixels.shape))

    def __iter__(self) -> Iterator[Tensor]:
        self._file.seek(0)
        for _, shape in self.shapes:
            yield torch.frombuffer(bytearray(self._file.read(shape.numel())), dtype=torch.uint8).view(shape)


def encode_pixels(model: NaViT, pixels: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tokens of each uint8 image or clip, on the CPU; projected, if the model has the projection."""
    for batch in _batches(pixels, model.config):
        tokens = model([normalise(vision.to(model.device)) for vision in batch])
        tokens = model.project(tokens) if model.config.projection else tokens
        yield from tokens.cpu().split([model.config.count_tokens(vision.shape) for vision in batch])


def save_tokens(path: Path, inputs: PixelSpool, tokens: Iterator[Tensor], overwrite: bool) -> int:
    """Returns their width. safetensors' own writer needs all tokens at once, so its layout is written here."""
    files, shapes = zip(*inputs.shapes, strict=True)
    grids, counts = list(map(inputs.config.grid, shapes)), list(map(inputs.config.count_tokens, shapes))
    first = next(tokens)
    small = {"counts": torch.tensor(counts), "grid_thw": torch.tensor(grids)}
    layouts = {**small, "tokens": first.new_empty(sum(counts), first.shape[1], device="meta")}
    header: dict[str, Any] = {"__metadata__": {"files": json.dumps([str(file) for file in files])}}
    for (name, x), end in zip(layouts.items(), accumulate(x.nbytes for x in layouts.values()), strict=True):
        header[name] = {"dtype": _STORED_AS[x.dtype], "shape": list(x.shape), "data_offsets": [end - x.nbytes, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path, overwrite=overwrite) as temporary, temporary.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for x in chain(small.values(), [first], tokens):
            file.write(x.contiguous().view(torch.uint8).numpy().data)
    return first.shape[1]


def _batches(pixels: Iterable[Tensor], config: NaViTConfig) -> Iterator[list[Tensor]]:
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
