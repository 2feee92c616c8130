"""The tensors that the model and its loop take, and their checks. All run before a ring is touched."""

from typing import Any, NamedTuple

from torch import Tensor

from kinetrope._checks import FLOATS, INDICES, check_tensor
from kinetrope.models.causal_wan.config import CLIP_TOKENS, CLIP_WIDTH, CausalWanConfig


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
