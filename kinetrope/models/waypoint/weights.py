"""From the tensors of a published checkpoint, in either spelling, to those of `Waypoint`."""

from functools import cached_property
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.models.checkpoint import Tensors, check_names
from kinetrope.models.waypoint.config import FOURIER_FEATURES, WaypointConfig, noise_features

# The names and shapes under which one tensor may be stored. The first name that a file has wins. The last is the
# published one, which an error names.
Spellings = list[tuple[str, tuple[int, ...]]]


class PublishedWeights:
    """A checkpoint in either spelling. Every name and shape is checked first, and `fetch` reads only what it needs."""

    def __init__(self, tensors: Tensors, config: WaypointConfig) -> None:
        self._tensors, self._config = tensors, config
        layout = _layout(config)
        self._sources: dict[str, str] = {}
        for role, spellings in layout.items():
            self._sources[role] = next((name for name, _ in spellings if name in tensors), spellings[-1][0])
        known = {name for spellings in layout.values() for name, _ in spellings}
        extra = [name for name in tensors if name not in known and ".cond_heads." not in name]
        check_names("Waypoint", set(self._sources.values()) - set(tensors), extra)
        for role, stored in self._sources.items():
            shapes = [list(shape) for name, shape in layout[role] if name == stored]
            if (found := list(tensors.shape(stored))) not in shapes:
                expected = " or ".join(map(str, shapes))
                raise ValueError(
                    f"the checkpoint does not fit its config: {stored} must have shape {expected}, got {found}"
                )

    def fetch(self, name: str) -> Tensor:
        """The value of one entry of `Waypoint.state_dict()`."""
        config, width = self._config, self._config.d_model
        if name == "modulation":
            # Upstream gives all six projections of a layer one bias, though the file holds two.
            biases = torch.stack([self._read(f"blocks.{layer}.bias") for layer in range(config.n_layers)]).float()
            levels = F.silu(self._noise_embedding[:, None] + biases)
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


def _layout(config: WaypointConfig) -> dict[str, Spellings]:
    """Every tensor of a checkpoint, by its role here."""
    width = config.d_model
    hidden, kernel = width * config.mlp_ratio, (width, config.channels, *config.patch)
    values = config.channels * config.patch[0] * config.patch[1]
    layout: dict[str, Spellings] = {
        "patchify.weight": [("patchify.weight", kernel)],
        "unpatchify.weight": [("unpatchify.weight", (values, width)), ("unpatchify.weight", kernel)],
        "unpatchify.bias": [("unpatchify.bias", (values,)), ("unpatchify.bias", (config.channels,))],
        "out_norm": [("out_norm.fc.weight", (2 * width, width))],
        "noise.fc1": [("denoise_step_emb.mlp.fc1.weight", (4 * width, FOURIER_FEATURES))],
        "noise.fc2": [("denoise_step_emb.mlp.fc2.weight", (width, 4 * width))],
        "ctrl_emb.fc1.weight": [("ctrl_emb.mlp.fc1.weight", (hidden, config.n_buttons + 3))],
        "ctrl_emb.fc2.weight": [("ctrl_emb.mlp.fc2.weight", (width, hidden))],
        "unused": [("ctrl_cfg.null_emb", (1, 1, width))],
    }
    square, joined, kv = (width, width), (width, 2 * width), (config.n_kv_heads * config.head_dim, width)
    of_a_layer: dict[str, Spellings] = {
        "attn.q_proj.weight": [("attn.q_proj.weight", square)],
        "attn.k_proj.weight": [("attn.k_proj.weight", kv)],
        "attn.v_proj.weight": [("attn.v_proj.weight", kv)],
        "attn.out_proj.weight": [("attn.out_proj.weight", square)],
        "attn.v_lamb": [("attn.v_lamb", ())],
        "mlp.fc1.weight": [("mlp.fc1.weight", (hidden, width)), ("dit_mlp.fc1.weight", (hidden, width))],
        "mlp.fc2.weight": [("mlp.fc2.weight", (width, hidden)), ("dit_mlp.fc2.weight", (width, hidden))],
        "bias": [(f"{head}.bias_in", (width,)) for head in ("cond_head", "mlp_cond_head", "attn_cond_head")],
    }
    of_a_fusion: dict[str, Spellings] = {
        "fusion.fc1.weight": [("ctrl_mlpfusion.mlp.fc1.weight", joined), ("ctrl_mlpfusion.fc1_x.weight", square)],
        "fc1_c": [("ctrl_mlpfusion.mlp.fc1.weight", joined), ("ctrl_mlpfusion.fc1_c.weight", square)],
        "fusion.fc2.weight": [("ctrl_mlpfusion.mlp.fc2.weight", square), ("ctrl_mlpfusion.fc2.weight", square)],
    }
    for i in range(config.n_layers):
        for role, spellings in (of_a_layer | of_a_fusion if i in config._controlled_layers else of_a_layer).items():
            layout[f"blocks.{i}.{role}"] = [(f"transformer.blocks.{i}.{name}", shape) for name, shape in spellings]
    # All layers share these six. A file may repeat them, and then upstream ends up with the last copy.
    for j in range(6):
        heads = (f"cond_head.cond_proj.{j}", f"{'attn' if j < 3 else 'mlp'}_cond_head.cond_proj.{j % 3}")
        copies = product(reversed(range(config.n_layers)), heads)
        layout[f"projection.{j}"] = [(f"transformer.blocks.{i}.{head}.weight", square) for i, head in copies]
    return layout


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    """In float64, which neither autocast nor a reduced matmul precision touches."""
    return F.linear(x.double(), weight.double())
