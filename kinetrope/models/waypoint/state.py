"""What the transformer remembers of each stream: a ring for every layer, and with them a clock."""

from collections.abc import Mapping
from math import pi
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope.models.streams import RingState
from kinetrope.models.waypoint.config import WaypointConfig, time_stride
from kinetrope.models.waypoint.constants import rotary_freqs
from kinetrope.ops import RingKV


class WaypointState(RingState):
    """The past of independent rollouts. `Waypoint.new_state` makes one."""

    def __init__(self, config: WaypointConfig, rings: list[RingKV]) -> None:
        self.config, self.rings, device = config, rings, rings[0].device
        # These are not buffers of the model, where `model.to(dtype)` would round them.
        across, down, time = (freqs.to(device) for freqs in rotary_freqs(config))
        y, x = ((2 * torch.arange(n, device=device).double() + 1) / n - 1 for n in (config.height, config.width))
        y, x = torch.cartesian_prod(y, x).T[..., None]
        angles = F.pad(torch.cat([x * across, y * down], -1), (0, len(time)))
        # A cosine is the sine of a quarter turn more, so a frame's two tables take three launches.
        self._angles = torch.stack([angles + pi / 2, angles])[:, None]
        self._turn_of_a_frame = F.pad(time * time_stride(config), (len(across) + len(down), 0))

    def rope_table(self, batch: int, stream_ids: Tensor | None) -> tuple[Tensor, Tensor]:
        """cos and sin, `[B, tokens, head_dim / 2]`, for the frame that each row's stream makes next."""
        frames = self._clocks(batch, stream_ids)[:, None, None]
        cos, sin = self._angles.addcmul(frames, self._turn_of_a_frame).sin().float().unbind()
        return cos, sin

    def layout(self, plain: bool = False) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that `read` may give, or with `plain` would give without a storage."""
        parts = (_parts(ring, plain) for ring in self.rings)
        return {f"rings.{layer}.{part}": form for layer, each in enumerate(parts) for part, form in each.items()}

    def read(self, stream: int) -> dict[str, Tensor]:
        """A copy of a stream's keys and values, oldest frame first."""
        states, parts = (ring.state([stream]) for ring in self.rings), _parts(self.rings[0])
        return {f"rings.{i}.{part}": held[part][0] for i, held in enumerate(states) for part in parts if part in held}

    def write(self, stream: int, tensors: Mapping[str, Tensor], clock: int) -> None:
        """Put back, in place, what `read` gave at that clock."""
        for layer, ring in enumerate(self.rings):
            held = {part: tensors[name][None] for part in _parts(ring) if (name := f"rings.{layer}.{part}") in tensors}
            geometry = torch.tensor([ring.window, ring.frame_tokens, ring.sink, ring.dilation])
            ring.load_state({**held, "clock": torch.tensor([clock]), "geometry": geometry}, [stream])


def _parts(ring: RingKV, plain: bool = False) -> dict[str, Any]:
    """The shape and dtype of what a ring's state holds for one stream."""
    rows, storage = (ring.window // ring.dilation, ring.frame_tokens, ring.kv_heads), None if plain else ring.storage
    parts = dict.fromkeys(("keys", "values"), ((*rows, ring.head_dim), storage or ring.dtype))
    scales = dict.fromkeys(("key_scales", "value_scales"), ((*rows, 1), torch.float32))
    return parts if storage is None else {**parts, **scales, "key_offsets": ((rows[2], ring.head_dim), torch.float32)}
