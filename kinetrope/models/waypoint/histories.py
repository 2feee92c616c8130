"""What TAEHV remembers of each stream: the last input of every layer that looks one step back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from kinetrope._checks import check_int
from kinetrope.models.streams import check_streams


class Histories:
    """One tensor `[streams + 1, H, W, C]` for each layer. The last row takes the writes of padding, whose id is −1."""

    def __init__(
        self, shapes: Sequence[tuple[int, int, int]], streams: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        # Side by side, so that a call takes one launch to read them all, and two to write them.
        self._shapes, self._sizes = list(shapes), [prod(shape) for shape in shapes]
        self._joined = torch.zeros(streams + 1, sum(self._sizes), device=device, dtype=dtype)

    @property
    def layers(self) -> list[Tensor]:
        return self._parted(self._joined)

    def of_rows(self, rows: Tensor) -> list[Tensor]:
        """A copy, `[B, H, W, C]` for each layer."""
        return self._parted(self._joined[rows])

    def keep(self, rows: Tensor, steps: Sequence[Tensor]) -> None:
        """The opposite, in place."""
        self._joined[rows] = torch.cat([step.detach().flatten(1) for step in steps], 1).to(self._joined.dtype)

    def _parted(self, joined: Tensor) -> list[Tensor]:
        parts = joined.split(self._sizes, 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]


@dataclass(frozen=True)
class TAEHVState:
    """The histories of `streams` independent videos. `TAEHV.new_state` makes one."""

    encoder: Histories
    decoder: Histories

    @property
    def streams(self) -> int:
        return len(self.decoder.layers[0]) - 1

    def reset(self, stream: int) -> None:
        for history in self._views(stream).values():
            history.zero_()

    def locate(self, latent_size: tuple[int, int], batch: int, stream_ids: Tensor | None, weight: Tensor) -> Tensor:
        """The row of the histories for each row of a batch, for a model that has this weight."""
        first = self.decoder.layers[0]
        if first.shape[1:3] != latent_size:
            raise ValueError(f"state is for latents of {list(first.shape[1:3])}, got a clip for {list(latent_size)}")
        if (first.shape[3], first.dtype, first.device) != (4 * len(weight), weight.dtype, weight.device):
            raise ValueError("state must come from this model's new_state, got one of another width, dtype or device")
        check_streams(stream_ids, batch, self.streams, first)
        if stream_ids is None:
            return torch.arange(batch, device=first.device)
        return stream_ids.clamp(-1, self.streams).long()  # both ends are the last row

    def layout(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that `read` gives."""
        return {name: (tuple(history.shape), history.dtype) for name, history in self._views(0).items()}

    def read(self, stream: int) -> dict[str, Tensor]:
        """A copy of a stream's histories, each `[H, W, C]`."""
        return {name: history.clone() for name, history in self._views(stream).items()}

    def write(self, stream: int, tensors: Mapping[str, Tensor]) -> None:
        """Put back, in place, what `read` gave."""
        for name, history in self._views(stream).items():
            history.copy_(tensors[name])

    def _views(self, stream: int) -> dict[str, Tensor]:
        check_int("stream", stream, least=0, most=self.streams - 1)
        halves = (("encoder", self.encoder), ("decoder", self.decoder))
        return {f"{name}.{i}": history[stream] for name, half in halves for i, history in enumerate(half.layers)}
