"""The transformer and the autoencoder joined, as functions of tensors that a graph can hold."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.models.configs import Limit, checked
from kinetrope.models.waypoint.taehv import SPACE, TAEHV, TIME
from kinetrope.models.waypoint.transformer import Waypoint

# The published models squeeze 16:9 frames into 2:1.
_FRAME_SIZES = {(512, 1024): (720, 1280), (256, 512): (360, 640)}


class Pipeline:
    """Two models and the state of `streams` worlds, all at fixed addresses.

    All its functions but `shrink` take the stream of each batch row first. They read nothing back to the
    host, and do the same work whatever the clocks say.
    """

    identity: dict[str, Any] | None = None  # for snapshots; kept here by an owner who never changes the weights

    def __init__(
        self, model: Waypoint, taehv: TAEHV, streams: int, frame_size: Sequence[int] | None, storage: torch.dtype | None
    ) -> None:
        self.model, self.taehv = model, taehv
        _, height, width = model.config.latent_shape
        self.inner_size = inner = (SPACE * height, SPACE * width)
        usual = _FRAME_SIZES.get(inner, inner) if model.config.auto_aspect_ratio else inner
        self.frame_size = usual if frame_size is None else checked("frame_size", frame_size, tuple[Limit, Limit])
        self.state = model.new_state(streams, storage=storage)
        self.histories = taehv.new_state((height, width), streams)

    def step(self, stream_ids: Tensor, controls: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """The next latents, and their RGB frames."""
        (latents,) = self.generate(stream_ids, controls, noise)
        return latents, *self.decode(stream_ids, latents)

    def show(self, stream_ids: Tensor, controls: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """`step` without its commit pass, which the frames do not need. `commit` must follow."""
        latents = self.model.generate(noise, controls, state=self.state, stream_ids=stream_ids, commit=False)
        return latents, *self.decode(stream_ids, latents)

    def commit(self, stream_ids: Tensor, controls: Tensor, latents: Tensor) -> tuple[Tensor, ...]:
        self.model(latents, 0.0, controls, state=self.state, stream_ids=stream_ids, commit=True)
        return ()

    def generate(self, stream_ids: Tensor, controls: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """The next latents alone."""
        return (self.model.generate(noise, controls, state=self.state, stream_ids=stream_ids),)

    def prime(self, stream_ids: Tensor, controls: Tensor, clips: Tensor) -> tuple[Tensor, ...]:
        """Commit clips from `shrink` as the next frames. Gives their latents, and those decoded."""
        latents = self.taehv.encode(clips, state=self.histories, stream_ids=stream_ids)[:, 0]
        self.commit(stream_ids, controls, latents)
        return latents, *self.decode(stream_ids, latents)

    def decode(self, stream_ids: Tensor, latents: Tensor) -> tuple[Tensor, ...]:
        """uint8 `[B, 4, *frame_size, 3]`."""
        rgb = self.taehv.decode(latents[:, None], state=self.histories, stream_ids=stream_ids)
        rgb = _resize(rgb.flatten(0, 1).float() * 255, self.frame_size).round_()
        return (rgb.to(torch.uint8).permute(0, 2, 3, 1).contiguous().unflatten(0, (-1, TIME)),)

    def shrink(self, frames: Tensor) -> Tensor:
        """uint8 `[1 or 4, h, w, 3]` as the encoder's 4 frames. Done outside `prime`, so one graph serves any size."""
        rgb = frames.to(self.taehv.device).contiguous().permute(0, 3, 1, 2).float() / 255
        return _resize(rgb, self.inner_size).to(self.taehv.dtype).expand(TIME, -1, -1, -1)


def _resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    # No antialiasing, as upstream.
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear", align_corners=False)
