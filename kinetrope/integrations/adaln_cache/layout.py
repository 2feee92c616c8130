"""What the cache reads and stores, and where a checkpoint keeps it. Native names are the canonical ones."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kinetrope._checks import check_type
from kinetrope.integrations.adaln_cache.schedule import Timesteps
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.configs import Layers, Size, from_file, read_config, validate

FilePath = str | os.PathLike[str]
WeightSource = FilePath | Mapping[str, Tensor]

BLOCK_VECTORS = 6  # shift, scale and gate, for attention and then for the MLP
FINAL_VECTORS = 2  # shift and scale
_ALL_BLOCK_VECTORS = 3 * BLOCK_VECTORS  # for video, text and audio

EMBEDDER = ("time_embedder.proj_in", "time_embedder.proj_out")
FINAL = "final_layer.adaln_proj.linear"

_FROM_DIFFUSERS = {
    "time_embedder.linear_1": EMBEDDER[0],
    "time_embedder.linear_2": EMBEDDER[1],
    "norm_out.linear": FINAL,
}
_DIFFUSERS_KEYS = {"timestep_input_dim": "freq_dim", "time_embed_hidden_size": "time_embed_hidden_dim"}
_BLOCK = re.compile(r"(?:transformer_)?(blocks\.\d+\.adaln_proj\.linear)")

# Where the published repository keeps each variant: diffusers' layout, and then the native one.
_FOLDERS = {"fl2va": ("transformer/", "FL2VA/transformer/"), "ref2va": ("transformer_ref/", "Ref2VA/transformer/")}
_FILES = ("model.safetensors", "diffusion_pytorch_model.safetensors")

# Sizes of the rest of the transformer, and those that follow from the others.
_OTHER_KEYS = (
    "num_attention_heads attention_head_dim num_refiner_layers ffn_dim in_channels audio_in_channels patch_size "
    "text_dim rope_freq_dim rope_theta norm_eps qk_norm_eps final_norm_eps adaln_out_features final_adaln_out_features "
    "token_refiner_num_layers ffn_hidden_size latents_dim audio_latents_dim rope_inv_freq_len"
).split()


@dataclass(frozen=True)
class Architecture:
    """The sizes that modulation depends on. The defaults are the published model's."""

    num_layers: Layers = 50
    hidden_size: Size = 5376
    timestep_input_dim: Size = 256
    time_embed_hidden_size: Size = 5376
    time_embed_dim: Size = 2688

    def __post_init__(self) -> None:
        validate(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """From native keys or diffusers'."""
        check_type("config", config, Mapping, "be a mapping, such as the content of config.json")
        renamed = {name: config[key] for name, key in _DIFFUSERS_KEYS.items() if key in config}
        return from_file("AdaLN cache", cls, {**renamed, **config}, [*_DIFFUSERS_KEYS.values(), *_OTHER_KEYS])

    def projections(self) -> dict[str, int]:
        """The width of each one's result, in the order of a forward."""
        blocks = (f"blocks.{layer}.adaln_proj.linear" for layer in range(self.num_layers))
        return {**dict.fromkeys(blocks, _ALL_BLOCK_VECTORS * self.hidden_size), FINAL: FINAL_VECTORS * self.hidden_size}

    def inputs(self) -> dict[str, Tensor]:
        """Every weight and bias that the tables depend on, on the meta device."""
        linears = [
            (EMBEDDER[0], torch.float32, self.time_embed_hidden_size, self.timestep_input_dim),
            (EMBEDDER[1], torch.float32, self.time_embed_dim, self.time_embed_hidden_size),
            *((name, torch.bfloat16, width, self.time_embed_dim) for name, width in self.projections().items()),
        ]
        return {
            f"{name}.{part}": _like(dtype, shape)
            for name, dtype, rows, columns in linears
            for part, shape in (("weight", (rows, columns)), ("bias", (rows,)))
        }

    def projection_bytes(self) -> int:
        return sum(entry.nbytes for name, entry in self.inputs().items() if not name.startswith(EMBEDDER))

    def payload(self, plans: Sequence[Timesteps], dtype: torch.dtype = torch.bfloat16) -> dict[str, Tensor]:
        """The five tensors of a sidecar, on the meta device."""
        rows = len(plans), max(map(len, plans))
        return {
            "plan_timesteps": _like(torch.float32, rows),
            "plan_lengths": _like(torch.int64, rows[:1]),
            "time_embeddings": _like(torch.float32, (*rows, self.time_embed_dim)),
            "block_params": _like(dtype, (*rows, self.num_layers, _ALL_BLOCK_VECTORS * self.hidden_size)),
            "final_params": _like(dtype, (*rows, FINAL_VECTORS * self.hidden_size)),
        }


def _like(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def form_of(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def native_module(path: str) -> str | None:
    """The native name of a linear layer that the cache reads, given that or diffusers' name. None for any other."""
    if block := _BLOCK.fullmatch(path):
        return block[1]
    return path if path in (*EMBEDDER, FINAL) else _FROM_DIFFUSERS.get(path)


def native_name(name: str) -> str | None:
    """The same for its weight or bias. Any other tensor of such a layer, such as a scale or a LoRA, is refused."""
    path, _, part = name.rpartition(".")
    if (module := native_module(path)) and part in ("weight", "bias"):
        return f"{module}.{part}"
    if any(native_module(name[: dot.start()]) for dot in re.finditer(r"\.", name)):
        raise ValueError(f"{name} belongs to a layer that the cache computes from its weight and bias alone")
    return None


def some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


class StoredTransformer:
    """One variant's files, whose names, shapes and shards are all checked before a tensor is read.

    `name` is its own folder, or a folder or hub repository that holds both variants.
    """

    def __init__(self, name: FilePath, variant: str, revision: str | None = None) -> None:
        checkpoint = Checkpoint(name, revision)
        if (named := _variant_by_name(checkpoint)) not in (None, variant):
            raise ValueError(f"{checkpoint.name} holds the {named} variant of the model, but {variant} is needed")
        folder = checkpoint.first_folder(*_FOLDERS[variant], *(["transformer/"] if named else []))
        self.name = checkpoint.name
        self.config = partial(read_config, checkpoint, filename=f"{folder}config.json")  # takes a parser
        try:
            self.architecture: Architecture = self.config(Architecture.from_config)
        except FileNotFoundError as error:
            places = " or ".join(_FOLDERS[variant])
            raise FileNotFoundError(f"found no {variant} transformer, in {places} or at the top: {error}") from None
        self.tensors = checkpoint.tensors(*(folder + filename for filename in _FILES))

        stored, expected = _stored_names(self.tensors), self.architecture.inputs()
        if missing := [key for key in expected if key not in stored]:
            raise ValueError(f"{self.name} has no {some(missing)}: is it MiniMax H3's transformer, and unpruned?")
        if extra := [stored[key] for key in stored if key not in expected]:
            raise ValueError(f"{self.name} has {some(extra)}, but its config has {self.architecture.num_layers} layers")
        for key, like in expected.items():
            if (shape := list(self.tensors.shape(stored[key]))) != list(like.shape):
                raise ValueError(f"{stored[key]} is {shape} in {self.name}, but its config needs {form_of(like)}")


def input_reader(weights: Mapping[str, Tensor], architecture: Architecture) -> Callable[[str], Tensor]:
    """Reads an input by its native name. The names are checked now, and each shape and dtype on reading."""
    check_type("weights", weights, Mapping, "be a checkpoint or a state dict")
    stored, expected = _stored_names(weights), architecture.inputs()
    if extra := [stored[name] for name in stored if name not in expected]:
        layers = architecture.num_layers
        raise ValueError(f"{extra[0]} is not a weight of the time embedder or of a projection, in {layers} layers")
    if missing := [name for name in expected if name not in stored]:
        raise ValueError(f"the weights lack {some(missing)}")

    def read(name: str) -> Tensor:
        tensor = weights[stored[name]]
        if form_of(tensor) != form_of(expected[name]):
            raise ValueError(f"{name} must be {form_of(expected[name])}, got {form_of(tensor)}")
        return tensor

    return read


def _stored_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in tensors:
        if (native := native_name(name)) and found.setdefault(native, name) != name:
            raise ValueError(f"{native} came twice, as {found[native]} and as {name}")
    return found


def _variant_by_name(checkpoint: Checkpoint) -> str | None:
    """The two variants have the same config and tensor names, so only the folder can tell them apart."""
    if not checkpoint.is_folder:
        return None
    folder = Path(os.path.abspath(os.path.expanduser(checkpoint.name)))
    if folder.name == "transformer_ref":
        return "ref2va"
    for name in (folder.name.lower(), folder.parent.name.lower() if folder.name == "transformer" else ""):
        if name in _FOLDERS:
            return name
    return "fl2va" if folder.name == "transformer" and folder.with_name("transformer_ref").is_dir() else None
