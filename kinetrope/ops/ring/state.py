"""The form of `RingKV.state`'s dict, which users store."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from kinetrope._checks import check_range, check_tensor, check_type

ROWS, SCALES, OFFSETS = ("keys", "values"), ("key_scales", "value_scales"), "key_offsets"


class Geometry(NamedTuple):
    window: int
    frame_tokens: int
    sink: int
    dilation: int
    spare: int = 0

    @property
    def slots(self) -> int:
        """The frames that a stream holds."""
        return self.sink + -(-(self.window - self.sink + self.spare) // self.dilation)

    @property
    def stated(self) -> list[int]:
        """Without a spare of 0, as released states have it."""
        return list(self if self.spare else self[:-1])


def check_state(
    state: Mapping[str, Tensor],
    ring: Geometry,
    sizes: tuple[int, int, int],
    dtype: torch.dtype,
    storage: torch.dtype | None,
) -> Geometry:
    """Returns that of the ring which saved it. `sizes` are the streams to load, the KV heads and the head size."""
    check_type("state", state, Mapping, "be a dict from RingKV.state")
    streams, kv_heads, head_dim = sizes
    parts = dict.fromkeys(ROWS, (dtype, head_dim))
    if SCALES[0] in state:
        if storage is None:
            raise ValueError("state comes from a ring with a storage of 8 bits, so this ring must have the same")
        parts = dict.fromkeys(ROWS, (storage, head_dim)) | dict.fromkeys(SCALES, (torch.float32, 1))
    if set(state) - {"marks", *[OFFSETS] * (SCALES[0] in state)} != {*parts, "clock", "geometry"}:
        raise ValueError(f"state must hold {', '.join(parts)}, clock and geometry, got {list(state)}")

    check_tensor("state['geometry']", state["geometry"], [torch.int64], "N")
    stated = state["geometry"].tolist()
    source = ring._replace(spare=stated[-1] if len(stated) == len(ring) else 0)
    if stated != source.stated or not 0 <= source.spare <= ring.spare:
        raise ValueError(
            "state must come from a ring with this one's window, frame_tokens, sink and dilation, and no more spare "
            f"frames: {ring.stated}, got {stated!s:.80}"
        )
    why = "the streams to load, in this ring's sizes"
    for name, (kind, width) in parts.items():
        shape = streams, source.slots, ring.frame_tokens, kv_heads, width
        check_tensor(f"state['{name}']", state[name], [kind], shape, why=why)
    if OFFSETS in state:
        check_tensor(f"state['{OFFSETS}']", state[OFFSETS], [torch.float32], sizes, why=why)
    for name, counts in (("clock", (streams,)), ("marks", (streams, 3))):
        if name in state:
            check_tensor(f"state['{name}']", state[name], [torch.int64], counts, why="the streams to load")
            check_range(f"state['{name}']", state[name], 0, 2**62)
    return source
