"""What the streaming transformers' states share: a ring for every layer, and with them a clock for every stream."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope._checks import INDICES, StreamIds, check_shape, check_stream_values, check_tensor, check_type
from kinetrope.models.building import check_fits
from kinetrope.ops import RingKV


class RingState:
    """The past of independent rollouts. A model's `new_state` makes one."""

    rings: list[RingKV]

    @property
    def clock(self) -> Tensor:
        """int64 `[streams]`, on the device: the frames, or blocks, committed so far."""
        return self.rings[0].clock

    @property
    def nbytes(self) -> int:
        return sum(ring.nbytes for ring in self.rings)

    def reset(self, stream_ids: StreamIds = None) -> None:
        """Make these streams, by default all, as good as new."""
        for ring in self.rings:
            ring.reset(stream_ids)

    def _append(self, layer: int, k: Tensor, v: Tensor, stream_ids: Tensor | None) -> None:
        """Each layer calls this in turn, and the clocks move with the last."""
        self.rings[layer].append_in_step(self.rings, k, v, stream_ids=stream_ids)

    def _clocks(self, batch: int, stream_ids: Tensor | None) -> Tensor:
        """Each batch row's clock. A padding row sees no past, so its clock is 0."""
        streams = len(self.clock)
        check_streams(stream_ids, batch, streams, self.clock)
        if stream_ids is None:
            return self.clock[:batch]
        return F.pad(self.clock, (0, 1))[stream_ids.clamp(-1, streams)]


def allocate_rings(what: str, layers: Sequence[Callable[..., RingKV]], device: torch.device) -> list[RingKV]:
    """Each of `layers` takes a device. They are measured first, and refused as `what` if they cannot fit."""
    check_fits(what, sum(make(device="meta").nbytes for make in layers), device)
    return [make(device=device) for make in layers]


def check_state(state: Any, kind: type[RingState], model: str, config: object) -> None:
    """That it came from the `new_state` of a model with this name and config."""
    check_type("state", state, kind, f"come from {model}.new_state")
    if state.config is not config and state.config != config:
        raise ValueError("state must come from this model's new_state, got one made for another config")


def check_streams(stream_ids: Tensor | None, batch: int, streams: int, held: Tensor) -> None:
    """That a batch has a stream for each row, in a state that has the tensor `held`."""
    if stream_ids is not None:
        check_tensor("stream_ids", stream_ids, INDICES, beside=("the state", held))
        check_shape("stream_ids", stream_ids, (batch,), why="one for each batch row")
        check_stream_values(stream_ids, streams)
    elif batch > streams:
        raise ValueError(f"the batch must have at most the state's {streams} streams, got {batch}")
