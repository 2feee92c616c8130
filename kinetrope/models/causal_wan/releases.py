"""The text-to-video models that were distilled from Wan2.1-T2V-1.3B. Their files hold no config, so it is here."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kinetrope._checks import check_choice, check_int, check_number, check_type
from kinetrope.models.causal_wan.config import CausalWanConfig
from kinetrope.models.causal_wan.weights import Weights
from kinetrope.models.checkpoint import Checkpoint
from kinetrope.models.configs import MAX_SIZE, check_fields, known_fields, read_config, refuse_unknown, section

WAN_1_3B = CausalWanConfig(
    model_type="t2v",
    dim=1536,
    num_heads=12,
    ffn_dim=8960,
    num_layers=30,
    in_dim=16,
    frame_seqlen=1560,
    max_chunk_size=-1,
    num_frame_per_block=3,
    num_action_per_block=0,
)
_FOUR_STEPS = (1000, 750, 500, 250)


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    """How a video is made, in latent frames, each of which decodes to 4 frames. The defaults are Self-Forcing's.

    Attributes:
        chunk_frames: how many are denoised together.
        window, sink: a chunk sees `window` frames, its own included, of which `sink` are the video's first.
        steps: the noise levels of a chunk's passes, falling from 1000, before `shift` warps them.
        first_steps: those of the first chunk, if they differ.
        move_sinks: keep the sinks' positions just before the window, so that a video can go on without end.
        keep_sinks: whether the sinks outlast a new prompt. Otherwise the window's oldest frames take their place.
        latent_size: a latent frame's height and width, an eighth of the video's.
    """

    chunk_frames: int = 3
    window: int = 21
    sink: int = 0
    steps: tuple[float, ...] = _FOUR_STEPS
    first_steps: tuple[float, ...] | None = None
    shift: float = 5.0
    move_sinks: bool = True
    keep_sinks: bool = True
    latent_size: tuple[int, int] = (60, 104)

    def __post_init__(self) -> None:
        check_fields(self, sink=0)
        if self.chunk_frames + self.sink > self.window:
            raise ValueError(
                f"window must hold the {self.sink} sink frames and a chunk of {self.chunk_frames}, got {self.window}"
            )
        for name in ("latent_size", "steps", *["first_steps"] * (self.first_steps is not None)):
            check_type(name, getattr(self, name), (list, tuple), "be a list")
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for steps in (self.steps, self.steps if self.first_steps is None else self.first_steps):
            for step in steps:
                check_number("steps", step)
            if not steps or sorted(set(steps), reverse=True) != list(steps) or not 0 < steps[-1] <= steps[0] <= 1000:
                raise ValueError(f"steps must fall from at most 1000 and stay above 0, got {list(steps)!s:.80}")
        if len(self.latent_size) != 2:
            raise ValueError(f"latent_size must be a height and a width, got {list(self.latent_size)!s:.80}")
        for side in self.latent_size:
            check_int("latent_size", side, 2, MAX_SIZE)
            if side % 2:
                raise ValueError(f"latent_size must be even, got {list(self.latent_size)}")


@dataclass(frozen=True)
class Release:
    hub_name: str
    file: str
    key: str
    settings: VideoSettings
    lora: str | None = None


_FRAMEWISE = VideoSettings(chunk_frames=1)
_CAUSAL_FORCING = "zhuhz22/Causal-Forcing"
RELEASES = {
    "self-forcing": Release("gdhe17/Self-Forcing", "checkpoints/self_forcing_dmd.pt", "generator_ema", VideoSettings()),
    "longlive": Release(
        "Efficient-Large-Model/LongLive-1.3B",
        "models/longlive_base.pt",
        "generator",
        VideoSettings(window=12, sink=3),
        lora="models/lora.pt",
    ),
    "chunkwise": Release(_CAUSAL_FORCING, "chunkwise/causal_forcing.pt", "generator", VideoSettings()),
    "framewise": Release(_CAUSAL_FORCING, "framewise/causal_forcing.pt", "generator_ema", _FRAMEWISE),
    **{
        name: Release(
            _CAUSAL_FORCING,
            f"causal-forcing++/{name}.pt",
            "generator_ema",
            replace(_FRAMEWISE, steps=steps, first_steps=_FOUR_STEPS),
        )
        for name, steps in (("framewise-2step", (1000, 500)), ("framewise-1step", (1000,)))
    },
}
# A config.json beside the weights may give other sizes. These keys of it describe how a video is made.
_SAMPLER_KEYS = {"num_frame_per_block": "chunk_frames", "denoising_step_list": "steps", "timestep_shift": "shift"}
_OTHER_KEYS = (*_SAMPLER_KEYS, "latent_height", "latent_width", "warp_denoising_step", "context_noise", "adapter")


def release_named(name: str, variant: str | None) -> Release | None:
    check_choice("variant", variant, (None, *RELEASES))
    named = {key: each for key, each in RELEASES.items() if each.hub_name.lower() == name.lower()}
    if variant is not None and named:
        check_choice(f"for {name}, variant", variant, tuple(named))
    return next(iter(named.values()), None) if variant is None else RELEASES[variant]


def find_release(checkpoint: Checkpoint, variant: str | None) -> Release | None:
    """By the hub name, or by the published file that a folder holds."""
    if (named := release_named(checkpoint.name, variant)) or not checkpoint.is_folder:
        return named
    for release in RELEASES.values():
        with suppress(FileNotFoundError):
            checkpoint.path(release.file)
            return release
    return None


def read_release(
    checkpoint: Checkpoint | None, release: Release, **changes: Any
) -> tuple[CausalWanConfig, VideoSettings, float | None]:
    """The network's sizes, the settings with these `changes`, and the LoRA's alpha if it is not its rank."""

    def parse(values: Mapping[str, Any]) -> tuple[CausalWanConfig, VideoSettings, float | None]:
        refuse_unknown("CausalWan", values, CausalWanConfig, _OTHER_KEYS)
        for key, covered in (("warp_denoising_step", True), ("context_noise", 0), ("model_type", "t2v")):
            check_choice(key, values.get(key, covered), (covered,))
        stated = {name: values[key] for key, name in _SAMPLER_KEYS.items() if key in values}
        if "latent_height" in values:
            stated["latent_size"] = values["latent_height"], values.get("latent_width")
        if (alpha := section(values, "adapter").get("alpha")) is not None:
            check_number("adapter.alpha", alpha)
        return replace(WAN_1_3B, **known_fields(CausalWanConfig, values)), replace(release.settings, **stated), alpha

    config, settings, alpha = parse({})
    if checkpoint is not None and checkpoint.is_folder:
        with suppress(FileNotFoundError):
            config, settings, alpha = read_config(checkpoint, parse)
    settings = replace(settings, **changes)
    height, width = settings.latent_size
    return replace(config, frame_seqlen=height * width // 4), settings, alpha


def release_weights(checkpoint: Checkpoint, release: Release, alpha: float | None) -> Weights:
    base = Weights(checkpoint.tensors(release.file, (release.key, "generator_ema", "generator", "model")))
    return base if release.lora is None else Weights(checkpoint.tensors(release.lora, ("generator_lora",)), base, alpha)
