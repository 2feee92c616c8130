"""From picture and video files to NaViT's tokens, with the sizes and frames that transformers chooses."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, product
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from kinetrope._files import replacing
from kinetrope.media import VIDEO_SUFFIXES, read_picture, read_video
from kinetrope.models.checkpoint import Checkpoint, Source
from kinetrope.models.configs import Limit, NonNegative, published_config, read_config, refuse_unknown, validate
from kinetrope.models.navit.config import NaViTConfig
from kinetrope.models.navit.encoder import NaViT

# Each processor's section of processor_config.json, its own file in older checkpoints, and its settings.
_PROCESSORS = (
    ("video_processor", "video_preprocessor_config.json", ("max_video_frame_tokens", "fps", "num_frames")),
    ("image_processor", "preprocessor_config.json", ("max_image_tokens",)),
)
# What this preprocessor does. Any other value is a setting that it does not know.
_USUAL: dict[str, Any] = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize", "do_convert_rgb", "do_sample_frames"), True),
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "rescale_factor": 1 / 255,
    "resample": 1,
}
_WITHOUT_EFFECT = ("default_to_square", "frame_timestamp_format", "return_metadata", "data_format")
BATCH_TOKENS = 4096  # one picture at the cap
_STORED_AS = {torch.int64: "I64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}

_PUBLISHED = {
    "meta-models/Muse-Spark-Open-816B-A42B": NaViTConfig(),
    "meta-models/Muse-Glimmer-30B": NaViTConfig(text_hidden_size=6656),
}


@dataclass(frozen=True)
class NaViTPreprocessor:
    """Called with a file, it gives a float32 image `[3,h,w]` or clip `[T,3,h,w]` with values from −1 to 1.

    Attributes:
        max_video_frame_tokens: the cap for each segment of a clip, which is a pair of frames.
        fps, num_frames: how many frames are taken from each second of a video, and at most in all.
    """

    config: NaViTConfig = NaViTConfig()  # noqa: RUF009 (frozen)
    max_image_tokens: Limit = 4096
    max_video_frame_tokens: Limit = 144
    fps: NonNegative = 2.0
    num_frames: Limit = 96

    @classmethod
    def from_pretrained(cls, hub_name_or_folder: Source, *, revision: str | None = None) -> "NaViTPreprocessor":
        """With the settings of the checkpoint's processor files, where it has any."""
        checkpoint = Checkpoint(hub_name_or_folder, revision)
        config, joint = read_config(checkpoint, NaViTConfig.from_dict), _optional(checkpoint, "processor_config.json")
        sections = [(joint.get(key) or _optional(checkpoint, file), names) for key, file, names in _PROCESSORS]
        for found, _ in sections:
            if not isinstance(found, dict):
                raise ValueError(f"the processor settings of {checkpoint.name} must be JSON objects, got {found!r:.80}")
            usual = _USUAL | {"patch_size": config.patch_size, "merge_size": config.merge_size}
            usual["temporal_patch_size"] = config.patch_temporal
            unusual = {key: value for key, value in found.items() if key not in usual or value != usual[key]}
            refuse_unknown("NaViT preprocessor", unusual, cls, _WITHOUT_EFFECT)
        try:
            return cls(config, **{key: found[key] for found, names in sections for key in names if key in found})
        except (TypeError, ValueError) as error:
            raise ValueError(f"the processor settings of {checkpoint.name}: {error}") from None

    def __post_init__(self) -> None:
        validate(self)

    def __call__(self, path: str | os.PathLike[str]) -> Tensor:
        return normalise(self.pixels(path))

    def pixels(self, path: str | os.PathLike[str]) -> Tensor:
        """The resized image or clip, still in uint8. The file's suffix says which it is."""
        if Path(path).suffix.lower() not in VIDEO_SUFFIXES:
            picture = read_picture(path)
            size = self.target_size(picture.shape[0], picture.shape[1], self.max_image_tokens)
            return torch.from_numpy(_resize(picture, size)).movedim(-1, -3)

        frames: list[NDArray[np.uint8]] = []
        for frame in read_video(path, self.frame_indices):
            # The first frame decides, since a stream may change its size on the way.
            size = size if frames else self.target_size(frame.shape[0], frame.shape[1], self.max_video_frame_tokens)
            frames.append(_resize(frame, size))
        frames += frames[-1:] * (-len(frames) % self.config.patch_temporal)
        return torch.from_numpy(np.stack(frames)).movedim(-1, -3)

    def target_size(self, height: int, width: int, max_tokens: int) -> tuple[int, int]:
        """The nearest size of whole tokens that best keeps the aspect, within the cap."""
        side = self.config.patch_size * self.config.merge_size
        down, across = height / side, width / side
        if down * across > max_tokens:
            aspect = across / down
            down = (max_tokens / aspect) ** 0.5
            across = down * aspect
        # Ties are common, and upstream breaks them by the order of this very set.
        near = set(product((math.floor(down), math.ceil(down)), (math.floor(across), math.ceil(across))))
        fitting = [(m, n) for m, n in near if 1 <= m * n <= max_tokens]
        # Only a strip one token thick has no fit. It is squeezed, where transformers would exceed the cap.
        strip = (min(max(1, round(down)), max_tokens), min(max(1, round(across)), max_tokens))
        m, n = min(fitting, key=lambda grid: abs(grid[0] / grid[1] - height / width), default=strip)
        return m * side, n * side

    def frame_indices(self, frames: int, rate: float) -> list[int]:
        """Which of a video's frames to take, spread evenly from the first to the last."""
        segment = self.config.patch_temporal
        count = min(int(frames * self.fps / rate), self.num_frames, frames)
        count = min(max(count - count % segment, segment), frames)
        # In float32 as upstream: exact arithmetic sometimes picks the next frame.
        return torch.linspace(0, frames - 1, count, dtype=torch.float32, device="cpu").long().tolist()


def normalise(pixels: Tensor) -> Tensor:
    return pixels.float().div_(127.5).sub_(1)


def _resize(pixels: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.LANCZOS))


def _optional(checkpoint: Checkpoint, filename: str) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        return checkpoint.config(filename)
    return {}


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
