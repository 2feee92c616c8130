"""The names, shapes and dtypes of what the cache reads and stores. Native names are the canonical ones."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch

from kinetrope.integrations.adaln_cache.schedule import Plan
from kinetrope.models.configs import check_fields

MODALITIES = 3  # video, text and audio
BLOCK_VECTORS = 6  # shift, scale and gate, for attention and then for the MLP
FINAL_VECTORS = 2  # shift and scale

EMBEDDER = ("time_embedder.proj_in", "time_embedder.proj_out")
FINAL = "final_layer.adaln_proj.linear"
PAYLOAD = ("plan_timesteps", "plan_lengths", "time_embeddings", "block_params", "final_params")

_FROM_DIFFUSERS = {
    "time_embedder.linear_1": EMBEDDER[0],
    "time_embedder.linear_2": EMBEDDER[1],
    "norm_out.linear": FINAL,
}
_DIFFUSERS_KEYS = {"timestep_input_dim": "freq_dim", "time_embed_hidden_size": "time_embed_hidden_dim"}
_BLOCK = re.compile(r"(?:transformer_)?(blocks\.\d+\.adaln_proj\.linear)")


class Entry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')} {list(self.shape)}"


@dataclass(frozen=True)
class Architecture:
    """The sizes that modulation depends on. The defaults are the published model's."""

    num_layers: int = 50
    hidden_size: int = 5376
    timestep_input_dim: int = 256
    time_embed_hidden_size: int = 5376
    time_embed_dim: int = 2688

    def __post_init__(self) -> None:
        check_fields(self)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Architecture":
        """From native keys or diffusers'."""
        if not isinstance(config, Mapping):
            raise TypeError(
                f"config must be a mapping, such as the content of config.json, got {type(config).__name__}"
            )
        keys = [*_DIFFUSERS_KEYS.items(), *((field.name, field.name) for field in fields(cls))]
        return cls(**{name: config[key] for name, key in keys if key in config})

    def projections(self) -> dict[str, int]:
        """The width of each one's result, in the order of a forward."""
        blocks = (f"blocks.{layer}.adaln_proj.linear" for layer in range(self.num_layers))
        return {**dict.fromkeys(blocks, self._block_width), FINAL: FINAL_VECTORS * self.hidden_size}

    def inputs(self) -> dict[str, Entry]:
        """Every weight and bias that the tables depend on, the time embedder's first."""
        linears = [
            (EMBEDDER[0], torch.float32, self.time_embed_hidden_size, self.timestep_input_dim),
            (EMBEDDER[1], torch.float32, self.time_embed_dim, self.time_embed_hidden_size),
            *((name, torch.bfloat16, width, self.time_embed_dim) for name, width in self.projections().items()),
        ]
        return {
            f"{name}.{part}": Entry(dtype, shape)
            for name, dtype, rows, columns in linears
            for part, shape in (("weight", (rows, columns)), ("bias", (rows,)))
        }

    def projection_bytes(self) -> int:
        return sum(entry.nbytes for name, entry in self.inputs().items() if not name.startswith(EMBEDDER))

    def payload(self, plans: Sequence[Plan], dtype: torch.dtype = torch.bfloat16) -> dict[str, Entry]:
        """The five tensors of a sidecar."""
        rows = len(plans), max(map(len, plans))
        return {
            "plan_timesteps": Entry(torch.float32, rows),
            "plan_lengths": Entry(torch.int64, rows[:1]),
            "time_embeddings": Entry(torch.float32, (*rows, self.time_embed_dim)),
            "block_params": Entry(dtype, (*rows, self.num_layers, self._block_width)),
            "final_params": Entry(dtype, (*rows, FINAL_VECTORS * self.hidden_size)),
        }

    @property
    def _block_width(self) -> int:
        return MODALITIES * BLOCK_VECTORS * self.hidden_size


def native_module(path: str) -> str | None:
    """The native name of a linear layer that the cache reads, given that or diffusers' name. None for any other."""
    if block := _BLOCK.fullmatch(path):
        return block[1]
    return path if path in (*EMBEDDER, FINAL) else _FROM_DIFFUSERS.get(path)


def native_name(name: str) -> str | None:
    """The same for its weight or bias."""
    path, _, part = name.rpartition(".")
    module = native_module(path)
    return f"{module}.{part}" if module and part in ("weight", "bias") else None


def some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"
