"""Waypoint's settings, under the names of its `config.yaml`, and the constants that they give."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor

from kinetrope._checks import check_type
from kinetrope.models import configs
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.configs import MAX_SIZE, Finite, Layers, Positive, Size

FOURIER_FEATURES = 512


# Key: the one value that is implemented, and the value that a file without the key means.
_ARCHITECTURE = {
    "model_type": ("waypoint-1.5", "waypoint-1"),
    "rope_impl": ("ortho", "ortho"),
    "noise_conditioning": ("wan", "wan"),
    "value_residual": (True, False),
    "causal": (True, True),
    "ctrl_conditioning": (True, True),
    "ctrl_cond_dropout": (0.0, 0.0),
    "gated_attn": (False, False),
    "moe": (False, False),
    "prompt_conditioning": (None, None),
    "taehv_ae": (True, False),
}
_OPTIONAL = ("n_frames", "ae_uri", "rope_theta", "rope_nyquist_frac", "auto_aspect_ratio", "exact_constants")


@dataclass(frozen=True, kw_only=True)
class WaypointConfig:
    """The defaults are Waypoint-1.5-1B at 720p; 360p is `height=8, width=16`. Both count tokens, not pixels.

    Upstream serves the model with its noise levels and its frequencies rounded to bfloat16, which moves phases by
    radians. We do too, in every dtype, unless `exact_constants` is set.
    """

    n_layers: Layers = 24
    d_model: Size = 2048
    mlp_ratio: Size = 4
    n_heads: Size = 32
    n_kv_heads: Size = 16
    channels: Size = 32
    patch: tuple[Size, Size] = (2, 2)
    height: Size = 16
    width: Size = 32
    local_window: Size = 16
    global_window: Size = 128
    global_pinned_dilation: Size = 8
    global_attn_period: Size = 4
    global_attn_offset: Annotated[int, Meta(ge=-MAX_SIZE, le=MAX_SIZE)] = -1
    n_buttons: Size = 256
    ctrl_conditioning_period: Size = 3
    scheduler_sigmas: tuple[Finite, ...] = (1.0, 0.9, 0.75, 0.3, 0.0)
    base_fps: Positive = 15
    inference_fps: Positive = 60
    temporal_compression: Size = 4
    n_frames: Size = 512  # the training length, which is no limit
    ae_uri: str = "Overworld-Models/taehv1_5"
    rope_theta: Positive = 10000.0
    rope_nyquist_frac: Positive = 0.8
    auto_aspect_ratio: bool = True
    exact_constants: bool = False

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], /, **overrides: Any) -> "WaypointConfig":
        """Read a checkpoint's config, with `overrides` on top. Training settings in it are ignored."""
        check_type("the config", values, Mapping, "be a mapping")
        names = [field.name for field in fields(cls)]
        if unknown := sorted(set(overrides) - {*names, *_ARCHITECTURE, *values, "tokens_per_frame"}):
            raise ValueError(f"cannot override {', '.join(unknown)}: Waypoint has no such setting")
        if overrides.keys() & {"height", "width"}:
            values = {key: value for key, value in values.items() if key != "tokens_per_frame"}
        values = {**values, **overrides}
        for key, (covered, absent) in _ARCHITECTURE.items():
            if values.get(key, absent) != covered:
                got = repr(values[key]) if key in values else f"no such key, which means {absent!r}"
                raise ValueError(f"this architecture is not supported: {key} must be {covered!r}, got {got}")
        implied = {"n_kv_heads": values.get("n_heads"), "inference_fps": values.get("base_fps")}
        values = {"patch": (1, 1), "temporal_compression": 1, **implied, **values}
        if missing := [name for name in names if name not in values and name not in _OPTIONAL]:
            raise ValueError(f"the config lacks {', '.join(missing)}")
        config = configs.from_file("Waypoint", cls, values, [*_ARCHITECTURE, "tokens_per_frame", "conv_kw"])
        if values.get("tokens_per_frame", config.tokens_per_frame) != config.tokens_per_frame:
            raise ValueError(
                f"tokens_per_frame must be height × width, {config.tokens_per_frame}, got {values['tokens_per_frame']}"
            )
        return config

    def __getattr__(self, name: str) -> Any:
        """The checkpoint's other keys, such as `prompt_conditioning`, each of which has one possible value."""
        if name not in _ARCHITECTURE:
            raise AttributeError(f"WaypointConfig has no attribute {name!r}")
        return _ARCHITECTURE[name][0]

    def __post_init__(self) -> None:
        configs.validate(self)
        configs.check_heads(self, "d_model", "n_heads")
        configs.check_divides(self, "n_kv_heads", "n_heads")
        configs.check_divides(self, "global_pinned_dilation", "global_window")
        sigmas = self.scheduler_sigmas
        if len(sigmas) < 2 or sigmas[-1] != 0 or sorted(set(sigmas), reverse=True) != list(sigmas):
            raise ValueError(f"scheduler_sigmas must be two or more levels that descend to 0, got {list(sigmas)}")
        stride = self.base_fps * self.temporal_compression / self.inference_fps
        if not math.isclose(stride, time_stride(self)):
            raise ValueError(f"base_fps × temporal_compression / inference_fps must be a whole number, got {stride:g}")

    @property
    def head_dim(self) -> int:
        return self.d_model // self.n_heads

    @property
    def tokens_per_frame(self) -> int:
        return self.height * self.width

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        return self.channels, self.height * self.patch[0], self.width * self.patch[1]

    @property
    def _controlled_layers(self) -> range:
        return range(0, self.n_layers, self.ctrl_conditioning_period)

    def window(self, layer: int) -> tuple[int, int]:
        """The window and the dilation of a layer's ring."""
        if (layer - self.global_attn_offset) % self.global_attn_period == 0:
            return self.global_window, self.global_pinned_dilation
        return self.local_window, 1


def time_stride(config: WaypointConfig) -> int:
    """How far the rotary clock moves with each latent frame."""
    return round(config.base_fps * config.temporal_compression / config.inference_fps)


PUBLISHED = {
    "Overworld/Waypoint-1.5-1B": WaypointConfig(),
    "Overworld/Waypoint-1.5-1B-360P": WaypointConfig(height=8, width=16),
}


def config_of(checkpoint: Checkpoint, /, **overrides: Any) -> WaypointConfig:
    def parse(values: Mapping[str, Any]) -> WaypointConfig:
        # Upstream reads no other keys for these two models, whatever their training has left in the file.
        if checkpoint.name.lower() in map(str.lower, PUBLISHED):
            values = {key: values[key] for key in values if key in (*_ARCHITECTURE, *asdict(WaypointConfig()))}
        return WaypointConfig.from_dict(values, **overrides)

    return configs.read_config(checkpoint, parse, "config.yaml")


def noise_levels(config: WaypointConfig) -> Tensor:
    return _as_served(torch.tensor(config.scheduler_sigmas, dtype=torch.float32, device="cpu"), config)


def noise_features(config: WaypointConfig) -> Tensor:
    """`[levels, 512]`: the Fourier features of each noise level."""
    freqs = torch.logspace(0, -1, FOURIER_FEATURES // 2, base=10000.0, dtype=torch.float32, device="cpu")
    phases = 1000 * noise_levels(config)[:, None] * _as_served(freqs, config)
    return math.sqrt(2) * torch.cat([phases.sin(), phases.cos()], -1)


def rotary_freqs(config: WaypointConfig) -> list[Tensor]:
    """For x, y and time, in float64. Each frequency serves two consecutive pairs of channels."""
    pairs = config.head_dim // 8
    highest = config.rope_nyquist_frac * min(config.height, config.width) / 2
    space = math.pi * torch.linspace(1, highest, (pairs + 1) // 2, dtype=torch.float32, device="cpu")
    time = config.rope_theta ** -(torch.arange(pairs, dtype=torch.float32, device="cpu") / pairs)
    space, time = (_as_served(freqs, config).double().repeat_interleave(2) for freqs in (space, time))
    return [space[:pairs], space[:pairs], time]


def _as_served(values: Tensor, config: WaypointConfig) -> Tensor:
    """Upstream rounds four sets of constants to bfloat16 when it serves the model. All are made on the CPU."""
    return values if config.exact_constants else values.bfloat16().float()
