"""From the tensors of a published checkpoint, in either spelling, to those of `Waypoint`."""

from collections.abc import Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.models.checkpoint import Tensors, check_names
from kinetrope.models.waypoint.config import WaypointConfig
from kinetrope.models.waypoint.constants import FOURIER_FEATURES, noise_features

Shape = tuple[int, ...]


class PublishedWeights:
    """Checks every name and shape before it reads a tensor. `fetch` then reads only what one entry needs."""

    def __init__(self, tensors: Tensors, config: WaypointConfig) -> None:
        self._tensors, self._config = tensors, config
        self._known: set[str] = set()
        self._missing: list[str] = []
        self._misshapen: list[str] = []
        self._sources: dict[str, str] = {}  # the stored name for each role
        self._find_ends()
        for layer in range(config.n_layers):
            self._find_layer(layer)
        self._find_projections()
        extra = [name for name in tensors if name not in self._known and ".cond_heads." not in name]
        check_names("Waypoint", self._missing, extra)
        if self._misshapen:
            raise ValueError(f"the checkpoint does not fit its config: {self._misshapen[0]}")

    def fetch(self, name: str) -> Tensor:
        """The value of one entry of `Waypoint.state_dict()`."""
        config, width = self._config, self._config.d_model
        if name == "modulation":
            levels = F.silu(self._noise_embedding[:, None] + self._biases())
            return torch.stack([_linear(levels, self._read(f"projection.{j}")) for j in range(6)], 2)
        if name == "head_modulation":
            return _linear(F.silu(self._noise_embedding), self._read("out_norm")).unflatten(1, (2, width))
        if name == "ctrl_proj.weight":  # the last columns, whether the matrix is stored whole or in halves
            return torch.cat([self._read(f"blocks.{i}.fc1_c")[:, -width:] for i in config._controlled_layers])
        if name.endswith("qkv_proj.weight"):
            return torch.cat([self._read(name.replace("qkv", part)) for part in "qkv"])
        tensor = self._read(name)
        if name.endswith("fusion.fc1.weight"):
            return tensor[:, :width].contiguous()
        if name == "patchify.weight":
            return tensor.flatten(1)
        if name == "unpatchify.weight" and tensor.dim() == 4:
            return tensor.flatten(1).T.contiguous()
        if name == "unpatchify.bias" and len(tensor) == config.channels:
            return tensor.repeat_interleave(config.patch[0] * config.patch[1])
        return tensor

    def _read(self, role: str) -> Tensor:
        return self._tensors[self._sources[role]]

    @cached_property
    def _noise_embedding(self) -> Tensor:
        hidden = F.silu(_linear(noise_features(self._config), self._read("noise.fc1")))
        return _linear(hidden, self._read("noise.fc2"))

    def _biases(self) -> Tensor:
        """[layers, D]. Upstream gives all six projections of a layer one bias, though the file holds two."""
        return torch.stack([self._read(f"blocks.{layer}.bias") for layer in range(self._config.n_layers)]).float()

    def _find(self, role: str, *spellings: tuple[str, Shape]) -> None:
        """The first name that the file has wins. The last is the published one, which an error names."""
        self._known.update(name for name, _ in spellings)
        found = next((name for name, _ in spellings if name in self._tensors), None)
        if found is None:
            self._missing.append(spellings[-1][0])
            return
        self._sources[role] = found
        shapes = [list(shape) for name, shape in spellings if name == found]
        if (shape := list(self._tensors.shape(found))) not in shapes:
            self._misshapen.append(f"{found} must have shape {' or '.join(map(str, shapes))}, got {shape}")

    def _find_ends(self) -> None:
        config, width = self._config, self._config.d_model
        hidden, kernel = width * config.mlp_ratio, (width, config.channels, *config.patch)
        values = config.channels * config.patch[0] * config.patch[1]
        self._find("patchify.weight", ("patchify.weight", kernel))
        self._find("unpatchify.weight", ("unpatchify.weight", (values, width)), ("unpatchify.weight", kernel))
        self._find("unpatchify.bias", ("unpatchify.bias", (values,)), ("unpatchify.bias", (config.channels,)))
        self._find("out_norm", ("out_norm.fc.weight", (2 * width, width)))
        self._find("noise.fc1", ("denoise_step_emb.mlp.fc1.weight", (4 * width, FOURIER_FEATURES)))
        self._find("noise.fc2", ("denoise_step_emb.mlp.fc2.weight", (width, 4 * width)))
        self._find("ctrl_emb.fc1.weight", ("ctrl_emb.mlp.fc1.weight", (hidden, config.n_buttons + 3)))
        self._find("ctrl_emb.fc2.weight", ("ctrl_emb.mlp.fc2.weight", (width, hidden)))
        self._find("unused", ("ctrl_cfg.null_emb", (1, 1, width)))

    def _find_layer(self, layer: int) -> None:
        config, width = self._config, self._config.d_model
        hidden, kv_width, square = width * config.mlp_ratio, config.n_kv_heads * config.head_dim, (width, width)

        def find(role: str, shape: Shape, *names: str, whole: Sequence[tuple[str, Shape]] = ()) -> None:
            spellings = [*whole, *((name, shape) for name in names or [role])]
            self._find(f"blocks.{layer}.{role}", *((f"transformer.blocks.{layer}.{n}", s) for n, s in spellings))

        for part, rows in (("q", width), ("k", kv_width), ("v", kv_width), ("out", width)):
            find(f"attn.{part}_proj.weight", (rows, width))
        find("attn.v_lamb", ())
        find("mlp.fc1.weight", (hidden, width), "mlp.fc1.weight", "dit_mlp.fc1.weight")
        find("mlp.fc2.weight", (width, hidden), "mlp.fc2.weight", "dit_mlp.fc2.weight")
        find("bias", (width,), "cond_head.bias_in", "mlp_cond_head.bias_in", "attn_cond_head.bias_in")
        if layer in config._controlled_layers:
            whole = [("ctrl_mlpfusion.mlp.fc1.weight", (width, 2 * width))]
            find("fusion.fc1.weight", square, "ctrl_mlpfusion.fc1_x.weight", whole=whole)
            find("fc1_c", square, "ctrl_mlpfusion.fc1_c.weight", whole=whole)
            find("fusion.fc2.weight", square, "ctrl_mlpfusion.mlp.fc2.weight", "ctrl_mlpfusion.fc2.weight")

    def _find_projections(self) -> None:
        """All layers share these six. A file may repeat them, and then upstream ends up with the last copy."""
        square = (self._config.d_model, self._config.d_model)
        for j in range(6):
            heads = (f"cond_head.cond_proj.{j}", f"{'attn' if j < 3 else 'mlp'}_cond_head.cond_proj.{j % 3}")
            layers = reversed(range(self._config.n_layers))
            names = [f"transformer.blocks.{layer}.{head}.weight" for layer in layers for head in heads]
            self._find(f"projection.{j}", *((name, square) for name in names))


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """In float64, which neither autocast nor a reduced matmul precision touches."""
    return F.linear(x.double(), weight.double())
