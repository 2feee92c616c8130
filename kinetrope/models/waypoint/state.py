"""What the transformer remembers of each stream: a ring for every layer, and with them a clock."""

from collections.abc import Mapping
from math import pi
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from kinetrope.models.streams import RingState
from kinetrope.models.tokens import Gather
from kinetrope.models.waypoint.config import WaypointConfig, rotary_freqs, time_stride
from kinetrope.ops import RingKV


class WaypointState(RingState):
    """The past of independent rollouts. `Waypoint.new_state` makes one."""

    def __init__(self, config: WaypointConfig, rings: list[RingKV], mesh: DeviceMesh | None = None) -> None:
        self.config, self.rings, self.mesh, device = config, rings, mesh, rings[0].device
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
        parts = (_parts(ring, self.config.n_kv_heads, plain) for ring in self.rings)
        return {f"rings.{layer}.{part}": form for layer, each in enumerate(parts) for part, form in each.items()}

    def read(self, stream: int) -> dict[str, Tensor]:
        """A copy of a stream's keys and values, oldest frame first, with the heads of all ranks."""
        tensors = {}
        for layer, ring in enumerate(self.rings):
            held = ring.state([stream])
            for part, (shape, dtype) in _parts(ring, ring.kv_heads).items():
                x = held[part][0] if part in held else torch.zeros(shape, dtype=dtype, device=ring.device)
                if self.mesh is not None:  # as bytes, since gloo knows no FP8
                    x = Gather.apply(x.view(torch.uint8), self.mesh, -2).view(dtype)
                if part != "key_offsets" or x.any():
                    tensors[f"rings.{layer}.{part}"] = x
        return tensors

    def write(self, stream: int, tensors: Mapping[str, Tensor], clock: int) -> None:
        """Put back, in place, what `read` gave at that clock, on any number of ranks."""
        for layer, ring in enumerate(self.rings):
            first = 0 if self.mesh is None else self.mesh.get_local_rank() * ring.kv_heads
            whole = {part: tensors.get(f"rings.{layer}.{part}") for part in _parts(ring, ring.kv_heads)}
            held = {part: x.narrow(-2, first, ring.kv_heads)[None] for part, x in whole.items() if x is not None}
            geometry = torch.tensor([ring.window, ring.frame_tokens, ring.sink, ring.dilation])
            ring.load_state({**held, "clock": torch.tensor([clock]), "geometry": geometry}, [stream])


def _parts(ring: RingKV, heads: int, plain: bool = False) -> dict[str, Any]:
    """The shape and dtype of what a ring's state holds for one stream. The heads are the last axis but one."""
    rows, storage = (ring.window // ring.dilation, ring.frame_tokens, heads), None if plain else ring.storage
    parts = dict.fromkeys(("keys", "values"), ((*rows, ring.head_dim), storage or ring.dtype))
    scales = dict.fromkeys(("key_scales", "value_scales"), ((*rows, 1), torch.float32))
    return parts if storage is None else {**parts, **scales, "key_offsets": ((heads, ring.head_dim), torch.float32)}
