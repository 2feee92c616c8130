"""CausalWan's sizes and settings, under the names that a checkpoint's `config.json` uses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from msgspec import Meta

from kinetrope._checks import WIDEST_ROW, check_choice, check_int, check_type
from kinetrope.models import configs
from kinetrope.models.configs import MAX_SIZE, Count, Layers, NonNegative, Positive, Size, section

CLIP_TOKENS, CLIP_WIDTH = 257, 1280

# What a file means by leaving a key out, where that is not DROID's value.
_UNSTATED = {
    "model_type": "t2v",
    "dim": 2048,
    "num_heads": 16,
    "ffn_dim": 8192,
    "num_layers": 32,
    "in_dim": 16,
    "frame_seqlen": 220,
    "max_chunk_size": -1,
    "num_frame_per_block": 1,
    "num_action_per_block": 32,
}
_FROM_THE_HEAD = (
    "action_dim",
    "max_state_dim",
    "num_frame_per_block",
    "decouple_inference_noise",
    "video_inference_final_noise",
)
# Upstream accepts these, and does nothing with them.
_WITHOUT_EFFECT = ("sink_size", "num_registers", "max_num_embodiments", "diffusion_model_pretrained_path")
FOUR_STEPS = (1000, 750, 500, 250)
_UNSET: Any = None

_Even = Annotated[int, Meta(ge=2, le=MAX_SIZE, multiple_of=2)]
_PatchSide = Annotated[int, Meta(ge=1, le=64)]
_Timestep = Annotated[float, Meta(gt=0, le=1000)]


@dataclass(frozen=True, kw_only=True)
class VideoSettings:
    """How a video is made, in latent frames, each of which decodes to 4 frames.

    Those that you leave out are None, and a `VideoStream` takes its model's in their place.

    Attributes:
        chunk_frames: how many are denoised together.
        window, sink: a chunk sees `window` frames, its own included, of which `sink` are the video's first.
        steps: the noise levels of a chunk's passes, falling from 1000, before `shift` warps them.
        first_steps: those of the first chunk, if they differ from the `steps` that you give.
        move_sinks: keep the sinks' positions just before the window, so that a video can go on without end.
        keep_sinks: whether the sinks outlast a new prompt. Otherwise the window's oldest frames take their place.
        latent_size: a latent frame's height and width, an eighth of the video's.
    """

    chunk_frames: Size = _UNSET
    window: Size = _UNSET
    sink: Count = _UNSET
    steps: tuple[_Timestep, ...] = _UNSET
    first_steps: tuple[_Timestep, ...] | None = None
    shift: Positive = _UNSET
    move_sinks: bool = _UNSET
    keep_sinks: bool = _UNSET
    latent_size: tuple[_Even, _Even] = _UNSET

    def __post_init__(self) -> None:
        configs.validate(self)
        chunk, sink = self.chunk_frames or 1, self.sink or 0
        if chunk + sink > (self.window or MAX_SIZE):
            raise ValueError(f"window must hold the {sink} sink frames and a chunk of {chunk}, got {self.window}")
        for steps in (self.steps, self.first_steps):
            if steps is not None and (not steps or sorted(set(steps), reverse=True) != list(steps)):
                raise ValueError(f"steps must fall from at most 1000 and stay above 0, got {list(steps)!s:.80}")


SELF_FORCING = VideoSettings(
    chunk_frames=3,
    window=21,
    sink=0,
    steps=FOUR_STEPS,
    shift=5.0,
    move_sinks=True,
    keep_sinks=True,
    latent_size=(60, 104),
)


@dataclass(frozen=True, kw_only=True)
class CausalWanConfig:
    """The defaults are DreamZero-DROID's.

    Attributes:
        model_type: `"i2v"` attends to CLIP features as well as to the text, and `"t2v"` to the text alone.
        in_dim, out_dim: the channels of the latents and the conditioning video together, and of the latents.
        frame_seqlen: the tokens of one latent frame.
        max_chunk_size: the blocks that the window holds after the first frame. With −1 it holds 21 frames.
        num_action_per_block: with 0 the model makes video alone, and has no layers for actions.
        hidden_size: the width inside the state encoder and the action decoder.
        decouple_inference_noise: whether the loop leaves the video at the level `video_inference_final_noise`.
        concat_first_frame_latent: false in the 5B model, which ignores the conditioning video.
        video: a text-to-video model's own settings, whose window replaces that of `max_chunk_size`.
    """

    model_type: str = "i2v"
    dim: Annotated[int, Meta(ge=8, le=WIDEST_ROW)] = 5120
    num_heads: Size = 40
    ffn_dim: Size = 13824
    num_layers: Layers = 40
    in_dim: Size = 36
    out_dim: Size = 16
    patch_size: tuple[_PatchSide, _PatchSide, _PatchSide] = (1, 2, 2)
    frame_seqlen: Size = 880
    freq_dim: _Even = 256
    text_len: Size = 512
    text_dim: Size = 4096
    eps: Positive = 1e-6
    qk_norm: bool = True
    cross_attn_norm: bool = True
    max_chunk_size: Annotated[int, Meta(ge=-1, le=MAX_SIZE)] = 4
    num_frame_per_block: Size = 2
    num_action_per_block: Count = 24
    num_state_per_block: Size = 1
    action_dim: Size = 32
    max_state_dim: Size = 64
    hidden_size: Size = 1024
    decouple_inference_noise: bool = False
    video_inference_final_noise: NonNegative = 0.8
    concat_first_frame_latent: bool = True
    video: VideoSettings | None = None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "CausalWanConfig":
        """Read the whole policy's `config.json`. Keys that have no effect upstream, such as `sink_size`, have none."""
        check_choice("model_type", values.get("model_type"), ("vla",))
        head = section(section(values, "action_head_cfg"), "config")
        if not (model := section(head, "diffusion_model_cfg")):
            raise ValueError("action_head_cfg.config has no diffusion_model_cfg: is it of another model?")
        found = {**_UNSTATED, **model, **{name: head[name] for name in _FROM_THE_HEAD if name in head}}
        if found["model_type"] == "ti2v":  # which has the same layers
            found["model_type"] = "i2v"
        return configs.from_file("CausalWan", cls, found, _WITHOUT_EFFECT)

    def __post_init__(self) -> None:
        check_type("video", self.video, VideoSettings | None, "be a VideoSettings")
        configs.validate(self)
        check_choice("model_type", self.model_type, ("i2v", "t2v"))
        configs.check_heads(self, "dim", "num_heads")
        if self.patch_size[0] != 1:
            raise ValueError(f"patch_size must be (1, height, width), got {self.patch_size}")
        check_int("in_dim", self.in_dim, self.out_dim, MAX_SIZE if self.concat_first_frame_latent else self.out_dim)
        configs.check_divides(self, "num_state_per_block", "num_action_per_block")
        if self.video is None and self.window < self.num_frame_per_block:
            raise ValueError(
                f"max_chunk_size must give a window of at least one block of {self.num_frame_per_block} frames, "
                f"got {self.max_chunk_size}, which gives {self.window}"
            )

    @property
    def head_dim(self) -> int:
        return self.dim // self.num_heads

    @property
    def window(self) -> int:
        """The frames that a call sees, its own included."""
        if self.video is not None and self.video.window is not None:
            return self.video.window
        return 21 if self.max_chunk_size == -1 else self.max_chunk_size * self.num_frame_per_block + 1


def video_settings(config: CausalWanConfig, given: VideoSettings | None = None) -> VideoSettings:
    """Every setting: as it is `given`, or else as the config has it, or else as Self-Forcing does."""
    check_type("settings", given, VideoSettings | None, "be a VideoSettings")
    values: dict[str, Any] = {"chunk_frames": config.num_frame_per_block, "window": config.window}
    for settings in filter(None, (config.video, given)):
        values |= {name: value for name, value in vars(settings).items() if value is not None}
        if settings.steps is not None:  # the first chunk's steps go with the others
            values["first_steps"] = settings.first_steps
    return replace(SELF_FORCING, **values)
