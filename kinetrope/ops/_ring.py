"""The ring-buffer KV cache."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from kinetrope._checks import (
    FLOATS,
    INDICES,
    StreamIds,
    check_choice,
    check_head_dim,
    check_int,
    check_range,
    check_shape,
    check_stream_values,
    check_tensor,
)
from kinetrope.kernels.runtime.calls import AppendCall
from kinetrope.ops._ring_append import APPEND
from kinetrope.ops._ring_slots import frames_by_slot

_MOST_TOKENS = 2**30  # of one stream; the kernels count keys in 32 bits


class RingKV:
    """The past keys and values of `streams` independent rollouts, allocated once and never shifted.

    From a call that brings n frames at clock t, `ring_attention` sees each earlier frame g for which `g < sink`,
    or both `g % dilation == 0` and `g >= t + n − (window − sink)`. So `window` counts the sinks and the current frames.

    `stream_ids` is an integer tensor `[B]` that says which stream each batch row is, by default `0…B−1`. The ids
    are distinct, except that −1 pads a captured batch: it sees no past, and `append` and `reset` skip it.
    """

    def __init__(
        self,
        window: int,
        frame_tokens: int,
        kv_heads: int,
        head_dim: int,
        *,
        streams: int = 1,
        sink: int = 0,
        dilation: int = 1,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        sizes = {"window": window, "frame_tokens": frame_tokens, "kv_heads": kv_heads, "head_dim": head_dim}
        for name, size in {**sizes, "streams": streams, "dilation": dilation}.items():
            check_int(name, size, least=1)
        check_int("sink", sink, least=0, most=window - 1)
        check_head_dim("head_dim", head_dim)
        check_choice("dtype", dtype, (None, *FLOATS))
        tokens = (sink + -(-(window - sink) // dilation)) * frame_tokens
        if tokens > _MOST_TOKENS:
            raise ValueError(f"window and frame_tokens must give a stream at most {_MOST_TOKENS} tokens, got {tokens}")
        self._geometry = (window, frame_tokens, sink, dilation)
        with torch.inference_mode(False):  # or a ring made in inference mode could never be changed outside it
            self._keys = torch.empty((streams, kv_heads, tokens, head_dim), dtype=dtype, device=device)
            self._values = torch.empty_like(self._keys)
            self._clock = torch.zeros(streams, dtype=torch.int64, device=device)

    @property
    def clock(self) -> Tensor:
        """int64 `[streams]`, on the ring's device: the frames appended so far, stored or not."""
        return self._clock

    @property
    def window(self) -> int:
        return self._geometry[0]

    @property
    def frame_tokens(self) -> int:
        return self._geometry[1]

    @property
    def sink(self) -> int:
        return self._geometry[2]

    @property
    def dilation(self) -> int:
        return self._geometry[3]

    @property
    def streams(self) -> int:
        return self._keys.shape[0]

    @property
    def kv_heads(self) -> int:
        return self._keys.shape[1]

    @property
    def head_dim(self) -> int:
        return self._keys.shape[3]

    @property
    def dtype(self) -> torch.dtype:
        return self._keys.dtype

    @property
    def device(self) -> torch.device:
        return self._keys.device

    @property
    def nbytes(self) -> int:
        """The memory that the keys and values take."""
        return 2 * self._keys.nbytes

    def __repr__(self) -> str:
        names = ("window", "frame_tokens", "kv_heads", "head_dim", "streams", "sink", "dilation", "dtype", "device")
        return f"RingKV({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    def append(self, k: Tensor, v: Tensor, *, stream_ids: Tensor | None = None) -> None:
        """Store whole frames, `[B, n·frame_tokens, kv_heads, head_dim]`, and advance the clocks by n.

        Old frames are evicted silently. What is stored is constant: no gradient flows back from it.
        """
        if isinstance(k, Tensor) and isinstance(v, Tensor) and (k.requires_grad or v.requires_grad):
            k, v = k.detach(), v.detach()
        APPEND(AppendCall(k, v, self._keys, self._values, self._clock, stream_ids, *self._geometry[1:]))

    def reset(self, stream_ids: StreamIds = None) -> None:
        """Make these streams, by default all, as good as new. No memory is cleared."""
        if stream_ids is None:
            self._clock.zero_()
        else:
            ids = self._stream_tensor(stream_ids, padding=True)
            self._clock.masked_fill_((torch.arange(self.streams, device=self.device)[:, None] == ids).any(1), 0)

    def read(self, stream: int) -> tuple[Tensor, Tensor, Tensor]:
        """A copy of what a stream holds, oldest first: k and v `[n·frame_tokens, kv_heads, head_dim]`, and the
        numbers of those n frames."""
        check_int("stream", stream, least=0, most=self.streams - 1)
        frames, slots = self._oldest_first(self._clock[stream, None])
        held = frames[0] >= 0
        k, v = (self._by_slot(storage)[stream, slots[0, held]].flatten(0, 1) for storage in (self._keys, self._values))
        return k, v, frames[0, held]

    def state(self, stream_ids: StreamIds = None) -> dict[str, Tensor]:
        """A copy of these streams, by default all, that `load_state` takes and safetensors can save.

        `keys` and `values` are `[streams, slots, frame_tokens, kv_heads, head_dim]`: the frames held, oldest first,
        then zeros. `clock` is `[streams]`, and `geometry` lists window, frame_tokens, sink and dilation.
        """
        ids = self._stream_tensor(stream_ids, padding=False)
        frames, slots = self._oldest_first(self._clock[ids])
        unused = (frames < 0)[..., None, None, None]
        return {
            "keys": self._by_slot(self._keys)[ids[:, None], slots].masked_fill_(unused, 0).contiguous(),
            "values": self._by_slot(self._values)[ids[:, None], slots].masked_fill_(unused, 0).contiguous(),
            "clock": self._clock[ids],
            "geometry": torch.tensor(self._geometry, device="cpu"),
        }

    def load_state(self, state: Mapping[str, Tensor], stream_ids: StreamIds = None) -> None:
        """Copy a `state`, from any device, into these streams, by default all. A misfit changes nothing."""
        ids = self._stream_tensor(stream_ids, padding=False)
        self._check_state(state, len(ids))
        keys, values, clock = (state[name].detach().to(self.device) for name in ("keys", "values", "clock"))
        _, slots = self._oldest_first(clock)
        self._by_slot(self._keys)[ids[:, None], slots] = keys
        self._by_slot(self._values)[ids[:, None], slots] = values
        self._clock[ids] = clock

    def _check_state(self, state: Mapping[str, Tensor], streams: int) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from RingKV.state, got {type(state).__name__}")
        if set(state) != {"keys", "values", "clock", "geometry"}:
            raise ValueError(f"state must hold keys, values, clock and geometry, got {list(state)}")
        check_tensor("state['geometry']", state["geometry"], [torch.int64])
        if state["geometry"].tolist() != list(self._geometry):
            raise ValueError(
                f"state must come from a ring with this one's window, frame_tokens, sink and dilation, "
                f"{list(self._geometry)}, got {state['geometry'].tolist()}"
            )
        for name in ("keys", "values"):
            check_tensor(f"state['{name}']", state[name], [self.dtype])
            shape = (streams, *self._by_slot(self._keys).shape[1:])
            check_shape(f"state['{name}']", state[name], shape, why="the streams to load, in this ring's sizes")
        check_tensor("state['clock']", state["clock"], [torch.int64])
        check_shape("state['clock']", state["clock"], (streams,), why="the streams to load")
        check_range("state['clock']", state["clock"], 0, 2**62)

    def _stream_tensor(self, stream_ids: StreamIds, padding: bool) -> Tensor:
        if stream_ids is None:
            return torch.arange(self.streams, device=self.device)
        ids: Any = stream_ids
        if isinstance(ids, (list, tuple, range)):
            if not all(isinstance(stream, Integral) for stream in ids):
                raise TypeError(f"stream_ids must hold integers, got {ids!r:.80}")
            ids = torch.tensor(ids, dtype=None if len(ids) else torch.int64, device="cpu")
        check_tensor("stream_ids", ids, INDICES, "B")
        # Saving and loading are never part of a graph, so they can afford to look.
        check_stream_values(ids if padding else ids.cpu(), self.streams, padding)
        return ids.to(self.device, torch.int64)

    def _by_slot(self, storage: Tensor) -> Tensor:
        return storage.transpose(1, 2).unflatten(1, (-1, self.frame_tokens))

    def _oldest_first(self, clock: Tensor) -> tuple[Tensor, Tensor]:
        """The frame numbers held, in order and then −1 for each unused slot, and the slots that they are in."""
        frames = frames_by_slot(clock, self._keys.shape[2] // self.frame_tokens, self.sink, self.dilation)
        slots = torch.where(frames < 0, clock[:, None], frames).argsort(dim=1, stable=True)
        return frames.gather(1, slots), slots
