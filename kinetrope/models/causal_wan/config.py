"""CausalWan's sizes and settings, under the names that a checkpoint's `config.json` uses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kinetrope._checks import WIDEST_ROW, check_choice, check_int, check_number, check_type
from kinetrope.models.configs import (
    MAX_SIZE,
    check_divides,
    check_fields,
    check_heads,
    known_fields,
    refuse_unknown,
    section,
)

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

    chunk_frames: int = _UNSET
    window: int = _UNSET
    sink: int = _UNSET
    steps: tuple[float, ...] = _UNSET
    first_steps: tuple[float, ...] | None = None
    shift: float = _UNSET
    move_sinks: bool = _UNSET
    keep_sinks: bool = _UNSET
    latent_size: tuple[int, int] = _UNSET

    def _over(self, others: "VideoSettings") -> "VideoSettings":
        given = {name: value for name, value in vars(self).items() if value is not None}
        return replace(others, **given | {"first_steps": self.first_steps} if "steps" in given else given)

    def __post_init__(self) -> None:
        if any(value is None for name, value in vars(self).items() if name != "first_steps"):
            self._over(replace(SELF_FORCING, chunk_frames=1, window=MAX_SIZE))  # which checks those that are given
            return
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
    dim: int = 5120
    num_heads: int = 40
    ffn_dim: int = 13824
    num_layers: int = 40
    in_dim: int = 36
    out_dim: int = 16
    patch_size: tuple[int, int, int] = (1, 2, 2)
    frame_seqlen: int = 880
    freq_dim: int = 256
    text_len: int = 512
    text_dim: int = 4096
    eps: float = 1e-6
    qk_norm: bool = True
    cross_attn_norm: bool = True
    max_chunk_size: int = 4
    num_frame_per_block: int = 2
    num_action_per_block: int = 24
    num_state_per_block: int = 1
    action_dim: int = 32
    max_state_dim: int = 64
    hidden_size: int = 1024
    decouple_inference_noise: bool = False
    video_inference_final_noise: float = 0.8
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
        refuse_unknown("CausalWan", model, cls, _WITHOUT_EFFECT)
        if found["model_type"] == "ti2v":  # which has the same layers
            found["model_type"] = "i2v"
        return cls(**known_fields(cls, found))

    def __post_init__(self) -> None:
        check_fields(self, max_chunk_size=-1, num_action_per_block=0, video_inference_final_noise=0)
        check_type("video", self.video, VideoSettings | None, "be a VideoSettings")
        check_choice("model_type", self.model_type, ("i2v", "t2v"))
        check_int("dim", self.dim, least=8, most=WIDEST_ROW)
        check_heads(self, "dim", "num_heads")
        if not isinstance(self.patch_size, (list, tuple)) or len(self.patch_size) != 3 or self.patch_size[0] != 1:
            raise ValueError(f"patch_size must be (1, height, width), got {self.patch_size!r:.80}")
        for side in self.patch_size:
            check_int("patch_size", side, least=1, most=64)
        object.__setattr__(self, "patch_size", tuple(self.patch_size))
        check_int(
            "in_dim", self.in_dim, least=self.out_dim, most=MAX_SIZE if self.concat_first_frame_latent else self.out_dim
        )
        if self.freq_dim % 2:
            raise ValueError(f"freq_dim must be even, got {self.freq_dim}")
        check_divides(self, "num_state_per_block", "num_action_per_block")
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

    @property
    def _video(self) -> VideoSettings:
        own = VideoSettings(chunk_frames=self.num_frame_per_block, window=self.window)
        return (self.video._over(own) if self.video else own)._over(SELF_FORCING)
