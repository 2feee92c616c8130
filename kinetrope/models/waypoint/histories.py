"""What TAEHV remembers of each stream: the last input of every layer that looks one step back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kinetrope._checks import check_int
from kinetrope.models.streams import check_streams


class Histories:
    """One tensor `[streams + 1, H, W, C]` for each layer. The last row takes the writes of padding, whose id is −1."""

    def __init__(
        self, shapes: Sequence[tuple[int, int, int]], streams: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.layers = [torch.zeros((streams + 1, *shape), device=device, dtype=dtype) for shape in shapes]

    def delay(self, layer: int, x: Tensor, rows: Tensor) -> Tensor:
        """The clips x, `[B·steps, C, H, W]`, one step late. Their last step is kept, in place, for the next call."""
        history = self.layers[layer]
        clips = x.permute(0, 2, 3, 1).unflatten(0, (len(rows), -1))
        late = history[rows]
        if clips.shape[1] > 1:
            late = torch.cat([late[:, None], clips[:, :-1]], 1).flatten(0, 1)
        history[rows] = clips[:, -1].detach().to(history.dtype)
        return late.permute(0, 3, 1, 2)


@dataclass(frozen=True)
class TAEHVState:
    """The histories of `streams` independent videos. `TAEHV.new_state` makes one."""

    encoder: Histories
    decoder: Histories

    @property
    def streams(self) -> int:
        return len(self.decoder.layers[0]) - 1

    @property
    def nbytes(self) -> int:
        return sum(history.nbytes for history in self._named().values())

    def reset(self, stream: int) -> None:
        check_int("stream", stream, least=0, most=self.streams - 1)
        for history in self._named().values():
            history[stream].zero_()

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
        return torch.where((stream_ids >= 0) & (stream_ids < self.streams), stream_ids.long(), self.streams)

    def layout(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that `read` gives."""
        return {name: (tuple(history.shape[1:]), history.dtype) for name, history in self._named().items()}

    def read(self, stream: int) -> dict[str, Tensor]:
        """A copy of a stream's histories, each `[H, W, C]`."""
        check_int("stream", stream, least=0, most=self.streams - 1)
        return {name: history[stream].clone() for name, history in self._named().items()}

    def write(self, stream: int, tensors: Mapping[str, Tensor]) -> None:
        """Put back, in place, what `read` gave."""
        check_int("stream", stream, least=0, most=self.streams - 1)
        for name, history in self._named().items():
            history[stream].copy_(tensors[name])

    def _named(self) -> dict[str, Tensor]:
        halves = (("encoder", self.encoder), ("decoder", self.decoder))
        return {f"{name}.{i}": history for name, half in halves for i, history in enumerate(half.layers)}
