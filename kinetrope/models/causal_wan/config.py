"""CausalWan's sizes and settings, under the names of its `config.json`, and checks of inputs against them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple

from msgspec import Meta
from torch import Tensor

from kinetrope._checks import (
    FLOATS,
    INDICES,
    WIDEST_ROW,
    check_choice,
    check_int,
    check_tensor,
    check_type,
)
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


def check_finite(**tensors: Tensor | None) -> None:
    """This waits for the GPU, so it is for the loop, and not for the model."""
    for name, tensor in tensors.items():
        if tensor is not None and not tensor.isfinite().all():
            raise ValueError(f"{name} must be finite, got NaN or infinity in it")


class Robot(NamedTuple):
    """What follows the video's tokens in a pass that acts."""

    action: Tensor
    timestep: Tensor
    state: Tensor


class InputChecks:
    """For a model of this config, one of whose tensors is `weight`. All run before a ring is touched."""

    def __init__(self, config: CausalWanConfig, weight: Tensor) -> None:
        self._config, self._beside = config, ("the model", weight)

    def shaped(self, name: str, value: Any, *shape: int, why: str) -> None:
        check_tensor(name, value, FLOATS, shape, why=why, beside=self._beside)

    def context(self, name: str, context: Any, batch: int | None = None) -> None:
        check_tensor(name, context, FLOATS, "B,text_len,text_dim")
        sizes = (len(context) if batch is None else batch, self._config.text_len, self._config.text_dim)
        self.shaped(name, context, *sizes, why="each prompt padded with zeros to text_len")

    def clip_feature(self, clip_feature: Any, batch: int) -> None:
        if self._config.model_type == "i2v":
            self.shaped("clip_feature", clip_feature, batch, CLIP_TOKENS, CLIP_WIDTH, why="an image for each prompt")
        elif clip_feature is not None:
            raise ValueError("clip_feature must be None, as a t2v model has no layers for it, got a value")

    def grid(self, name: str, latents: Any) -> tuple[int, int, int]:
        """The frames, rows and columns of these latents' tokens."""
        config, (_, tall, wide) = self._config, self._config.patch_size
        check_tensor(name, latents, FLOATS, "B,C,F,H,W", beside=self._beside)
        batch, channels, frames, height, width = latents.shape
        if channels != config.out_dim or batch == 0 or frames == 0:
            raise ValueError(f"{name} must have {config.out_dim} channels and not be empty, got {list(latents.shape)}")
        if height % tall or width % wide or (height // tall) * (width // wide) != config.frame_seqlen:
            raise ValueError(
                f"{name} must have frames of {config.frame_seqlen} whole patches of {tall}×{wide}, "
                f"the config's frame_seqlen, got frames of {height}×{width}"
            )
        return frames, height // tall, width // wide

    def y(self, y: Any, latents: Tensor, frames: int) -> None:
        if channels := self._config.in_dim - self._config.out_dim:
            self.shaped("y", y, len(latents), channels, frames, *latents.shape[3:], why="the conditioning video")
        elif y is not None and self._config.concat_first_frame_latent:
            raise ValueError("y must be None, as the config's in_dim leaves it no channels, got a value")

    def timesteps(self, name: str, timesteps: Any, batch: int, count: int, of: str) -> None:
        shapes = [(rows, columns) for rows in (batch, 1) for columns in (count, 1)]
        why = f"one for each {of}, or shared"
        check_tensor(name, timesteps, (*INDICES, *FLOATS), *shapes, why=why, beside=self._beside)

    def action(self, name: str, action: Any, batch: int) -> None:
        config = self._config
        self.shaped(name, action, batch, config.num_action_per_block, config.action_dim, why="one block's actions")

    def robot_state(self, robot_state: Any, batch: int) -> None:
        sizes = (batch, self._config.num_state_per_block, self._config.max_state_dim)
        self.shaped("robot_state", robot_state, *sizes, why="padded with zeros to max_state_dim")

    def robot(self, action: Any, timestep_action: Any, robot_state: Any, batch: int) -> Robot | None:
        missing = [given is None for given in (action, timestep_action, robot_state)]
        if all(missing):
            return None
        if not self._config.num_action_per_block:
            raise ValueError("this model makes video alone, so it takes no action, timestep_action or robot_state")
        if any(missing):
            raise ValueError("action, timestep_action and robot_state must be given together, got only some")
        self.action("action", action, batch)
        self.timesteps("timestep_action", timestep_action, batch, self._config.num_action_per_block, "action")
        self.robot_state(robot_state, batch)
        return Robot(action, timestep_action, robot_state)
