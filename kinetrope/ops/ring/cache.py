"""The ring-buffer KV cache."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, Final, TypeVar, cast

import torch
from torch import Tensor

from kinetrope import _checks as checks, _torch
from kinetrope._checks import INDICES, StreamIds, check_choice, check_int, check_shape, check_tensor
from kinetrope._tensors import is_readable
from kinetrope.kernels.quantize.call import EIGHT_BITS
from kinetrope.kernels.ring.call import AppendCall
from kinetrope.ops.quantize.op import Quantized, quantized_rows
from kinetrope.ops.ring.append import APPEND, check_frames
from kinetrope.ops.ring.formula import key_offsets_of
from kinetrope.ops.ring.slots import FLOOR, SINKS_SINCE, frames_by_slot, locate_streams, oldest_held, with_floor
from kinetrope.ops.ring.state import OFFSETS, ROWS, SCALES, Geometry, check_state
from kinetrope.ops.ring.writes import USE_AT, Writes, report
from kinetrope.runtime import current_target, is_intercepted, public

_MOST_TOKENS = 2**30  # of one stream; the kernels count keys in 32 bits

Value = TypeVar("Value")


def _read_only(read: Callable[["RingKV"], Value]) -> Value:
    """A property, which keeps the type of what it gives."""
    return cast(Value, property(read))


class RingKV:
    """The past keys and values of `streams` independent rollouts, allocated once and never shifted.

    From a call that brings n frames at clock t, `ring_attention` sees each earlier frame g for which `g < sink`,
    or both `g % dilation == 0` and `g >= t + n − (window − sink)`. So `window` counts the sinks and the current frames.
    Memory holds `spare` older frames too, which only `at` and `rewind` bring back into view.

    `stream_ids` is an integer tensor `[B]` that says which stream each batch row is, by default `0…B−1`. The ids
    are distinct, except that −1 pads a captured batch: it sees no past, and `append` and `reset` skip it.

    With a `storage` of `torch.int8` or `torch.float8_e4m3fn`, the past is held in 8 bits with a scale for each token
    and head, for inference. Inputs, outputs and `read` keep the ring's `dtype`. A large bias in a stream's first keys
    is held apart, and taken off all its keys.
    """

    window: Final[int] = _read_only(lambda ring: ring._geometry[0])
    frame_tokens: Final[int] = _read_only(lambda ring: ring._geometry[1])
    sink: Final[int] = _read_only(lambda ring: ring._geometry[2])
    dilation: Final[int] = _read_only(lambda ring: ring._geometry[3])
    spare: Final[int] = _read_only(lambda ring: ring._spare)
    streams: Final[int] = _read_only(lambda ring: ring._keys.shape[0])
    kv_heads: Final[int] = _read_only(lambda ring: ring._keys.shape[1])
    head_dim: Final[int] = _read_only(lambda ring: ring._keys.shape[3])
    dtype: Final[torch.dtype] = _read_only(lambda ring: ring._dtype)
    storage: Final[torch.dtype | None] = _read_only(lambda ring: ring._storage)
    device: Final[torch.device] = _read_only(lambda ring: ring._keys.device)
    _slots: Final[int] = _read_only(lambda ring: ring._keys.shape[2] // ring.frame_tokens)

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
        spare: int = 0,
        storage: torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        sizes = {"window": window, "frame_tokens": frame_tokens, "kv_heads": kv_heads, "head_dim": head_dim}
        for name, size in {**sizes, "streams": streams, "dilation": dilation}.items():
            check_int(name, size, least=1)
        check_int("sink", sink, least=0, most=window - 1)
        check_int("spare", spare, least=0)
        checks.check_head_dim("head_dim", head_dim)
        check_choice("dtype", dtype, (None, *checks.FLOATS))
        check_choice("storage", storage, (None, *EIGHT_BITS))
        tokens = Geometry(window, frame_tokens, sink, dilation, spare).slots * frame_tokens
        if tokens > _MOST_TOKENS:
            raise ValueError(f"window and frame_tokens must give a stream at most {_MOST_TOKENS} tokens, got {tokens}")
        self._geometry: tuple[int, int, int, int] = (window, frame_tokens, sink, dilation)
        self._spare: int = spare
        self._storage: torch.dtype | None = storage
        self._dtype: torch.dtype = dtype or torch.get_default_dtype()
        with torch.inference_mode(False):  # or a ring made in inference mode could never be changed outside it
            self._clock = torch.zeros(streams, dtype=torch.int64, device=device)
            self._marks = self._clock.new_zeros(streams, 3)
            self._token = self._clock.new_empty(1)
            if not torch.compiler.is_compiling():
                Writes.of(self._token, self._clock)
            if storage is not None and not torch.compiler.is_compiling():
                current_target(self._clock.device).require(storage)
            held = dtype if storage is None else torch.int8  # as plain bytes, since torch can do little with float8
            self._keys: Tensor = torch.empty((streams, kv_heads, tokens, head_dim), dtype=held, device=device)
            self._values = torch.empty_like(self._keys)
            scales = None if storage is None else self._keys.new_empty(*self._keys.shape[:3], 1, dtype=torch.float32)
            self._key_scales, self._value_scales = scales, None if scales is None else torch.empty_like(scales)
            self._key_offsets = _no_offsets(self._keys)

    def __getstate__(self) -> dict[str, Any]:
        """The record of writes means nothing to another ring, or in another process."""
        return {name: value for name, value in vars(self).items() if name != "_token"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Rings were pickled without marks, spare frames, a storage or offsets before they had any."""
        marks = state["_clock"].new_zeros(len(state["_clock"]), 3)
        plain = dict.fromkeys(("_storage", "_key_scales", "_value_scales")) | {"_dtype": state["_keys"].dtype}
        plain["_key_offsets"] = _no_offsets(state["_keys"])
        vars(self).update({"_spare": 0, "_token": marks.new_empty(1), "_marks": marks} | plain | state)
        Writes.of(self._token, self._clock)

    @property
    def clock(self) -> Tensor:
        """int64 `[streams]`, on the ring's device: the frames appended so far, stored or not.

        It is the ring's own tensor, and is read-only: a frame's number follows from it. `rewind` moves it back.
        """
        self._check_read()
        return self._clock

    @property
    def nbytes(self) -> int:
        """The memory that the keys and values take, with any scales."""
        return sum(held.nbytes for held in self._held.values())

    def __repr__(self) -> str:
        names: tuple[str, ...] = ("window", "frame_tokens", "kv_heads", "head_dim", "streams", "sink", "dilation")
        names += (*(name for name in ("spare", "storage") if getattr(self, name)), "dtype", "device")
        return f"RingKV({', '.join(f'{name}={getattr(self, name)}' for name in names)})"

    @public
    def append(self, k: Tensor, v: Tensor, *, stream_ids: Tensor | None = None) -> None:
        """Store whole frames, `[B, n·frame_tokens, kv_heads, head_dim]`, and advance the clocks by n.

        Old frames are evicted silently. What is stored is constant: no gradient flows back from it.
        """
        if self._admits(appends=True):
            self._store(k, v, self._clock, stream_ids)

    def append_in_step(
        self, rings: Sequence["RingKV"], k: Tensor, v: Tensor, *, stream_ids: Tensor | None = None
    ) -> None:
        """`append`, for one of a model's `rings`, which are at one clock and take their turns in order.

        The last one moves all the clocks at once, which saves a launch for each of the others.
        """
        last = self is rings[-1]
        if is_intercepted():
            self.append(k, v, stream_ids=stream_ids)
        elif self._admits(appends=True):
            self._store(k, v, self._clock, stream_ids, advance=last)
            if last and len(rings) > 1:
                _torch.copy_each([other._clock for other in rings[:-1]], [self._clock] * (len(rings) - 1))

    def rewind(self, frames: int | Tensor, *, stream_ids: StreamIds = None) -> None:
        """Drop the newest frames of these streams, by default all, and move their clocks back.

        A frame that has been overwritten stays gone, and is not seen. With `spare` frames, that many can be dropped
        with no such loss.

        Args:
            frames: an int, or an integer tensor with one for each of those streams. More than a stream has is an
                error on a CPU, and empties the stream on a GPU.
        """
        ids = self._stream_tensor(stream_ids, padding=True)
        wanted = self._for_each_row("frames", frames, ids.shape[0])
        streams, _, exists = locate_streams(self._clock, ids, ids.shape[0])
        dropped = torch.zeros_like(self._clock).index_add_(0, streams, wanted.long() * exists)
        if is_readable(dropped) and ((dropped < 0) | (dropped > self._clock)).any():
            given = f"{wanted.tolist()!s:.80} for the clocks {self._clock[ids].tolist()!s:.80}"
            raise ValueError(f"frames must be from 0 to each stream's clock, got {given}")
        self._admits()
        clock, floor = (self._clock - dropped.clamp(min=0)).clamp(min=0), self._marks[:, FLOOR]
        held = oldest_held(self._clock, floor, self._slots, self.sink, self.dilation)
        self._marks.copy_(with_floor(self._marks, torch.where(dropped > 0, held.minimum(clock), floor), clock))
        self._clock.copy_(clock)

    def write_sinks(self, k: Tensor, v: Tensor, *, stream_ids: Tensor | None = None) -> None:
        """Replace all the sink frames by `[B, sink·frame_tokens, kv_heads, head_dim]`. No clock moves.

        A stream whose clock is below `sink` has only that many frames, and takes only that many.
        """
        check_frames(k, v, self._keys, stream_ids)
        check_shape("k", k, (k.shape[0], self.sink * self.frame_tokens, *k.shape[2:]), why="the ring's sink frames")
        self._admits()
        self._store(k, v, torch.zeros_like(self._clock), stream_ids)
        if self.sink:
            ids = torch.arange(k.shape[0], device=self.device) if stream_ids is None else stream_ids
            self._marks[:, SINKS_SINCE] = torch.where(self._among(ids), self._clock, self._marks[:, SINKS_SINCE])

    def reset(self, stream_ids: StreamIds = None) -> None:
        """Make these streams, by default all, as good as new. No memory is cleared."""
        chosen = self._among(self._stream_tensor(stream_ids, padding=True))
        self._admits(begins=stream_ids is None)
        self._clock.masked_fill_(chosen, 0)
        self._marks.masked_fill_(chosen[:, None], 0)

    def read(self, stream: int) -> tuple[Tensor, Tensor, Tensor]:
        """A copy of what a stream holds, oldest first: k and v `[n·frame_tokens, kv_heads, head_dim]`, and the
        numbers of those n frames."""
        check_int("stream", stream, least=0, most=self.streams - 1)
        self._check_read()
        frames, slots = self._oldest_first(self._clock[stream, None], self._marks[stream, None])
        held = frames[0] >= 0
        k, v, *scales = (self._by_slot(part)[stream, slots[0, held]].flatten(0, 1) for part in self._held.values())
        if self._storage is not None:
            k = (Quantized(k.view(self._storage), scales[0]).dequantize() + self._key_offsets[stream]).to(self.dtype)
            v = Quantized(v.view(self._storage), scales[1]).dequantize(self.dtype)
        return k, v, frames[0, held]

    def state(self, stream_ids: StreamIds = None) -> dict[str, Tensor]:
        """A copy of these streams, by default all, that `load_state` takes and safetensors can save.

        `keys` and `values` are `[streams, slots, frame_tokens, kv_heads, head_dim]`: the frames held, oldest first,
        then zeros. `clock` is `[streams]`, and `geometry` lists window, frame_tokens, sink, dilation and any spare.
        If `rewind` or `write_sinks` has taken frames away, `marks` `[streams, 3]` records that. With a `storage`,
        `keys` and `values` have that dtype, and `key_scales` and `value_scales` have 1 in place of `head_dim`.
        If the keys have a bias, `key_offsets` `[streams, kv_heads, head_dim]` is to be added to them.
        """
        ids = self._stream_tensor(stream_ids, padding=False)
        self._check_read()
        marks = self._marks[ids]
        frames, slots = self._oldest_first(self._clock[ids], marks)
        unused = (frames < 0)[..., None, None, None]
        held = {name: self._by_slot(part)[ids[:, None], slots] for name, part in self._held.items()}
        held = {name: part.masked_fill_(unused, 0).contiguous() for name, part in held.items()}
        usually_zero = {"marks": marks} | ({} if self._storage is None else {OFFSETS: self._key_offsets[ids]})
        held |= {name: held[name].view(self._storage or self.dtype) for name in ROWS}
        held |= {n: x for n, x in usually_zero.items() if torch.compiler.is_compiling() or (not x.is_meta and x.any())}
        geometry = torch.tensor(Geometry(*self._geometry, self.spare).stated, device="cpu")
        return held | {"clock": self._clock[ids], "geometry": geometry}

    def load_state(self, state: Mapping[str, Tensor], stream_ids: StreamIds = None) -> None:
        """Copy a `state`, from any device, into these streams, by default all. A misfit changes nothing.

        A ring with a `storage` also takes the state of one without, and quantises it. One with `spare` frames also
        takes the state of one with fewer.
        """
        ids = self._stream_tensor(stream_ids, padding=False)
        sizes = len(ids), self.kv_heads, self.head_dim
        source = check_state(state, Geometry(*self._geometry, self.spare), sizes, self.dtype, self._storage)
        self._admits(begins=stream_ids is None)
        held = {name: state[name].detach().to(self.device) for name in self._held if name in state}
        if "key_scales" in state:
            self._key_offsets[ids] = state[OFFSETS].to(self.device) if OFFSETS in state else 0
        elif self._storage is not None:
            self._key_offsets[ids] = key_offsets_of(held["keys"][:, 0])
            centred = held["keys"] - self._key_offsets[ids, None, None]
            held["keys"], held["key_scales"] = quantized_rows(centred, self._storage)
            held["values"], held["value_scales"] = quantized_rows(held["values"], self._storage)
        clock = state["clock"].to(self.device)
        marks = state["marks"].to(self.device) if "marks" in state else clock.new_zeros(len(clock), 3)
        if source.slots < self._slots:  # what the smaller ring had overwritten is gone from this one too
            floor = oldest_held(clock, marks[:, FLOOR], source.slots, self.sink, self.dilation)
            marks = with_floor(marks, floor, clock)
        slots = self._oldest_first(clock, marks)[1][:, : source.slots]
        for name, part in self._held.items():
            self._by_slot(part)[ids[:, None], slots] = held[name].view(part.dtype)
        self._clock[ids], self._marks[ids] = clock, marks

    def _admits(self, appends: bool = False, begins: bool = False) -> bool:
        if torch.compiler.is_compiling():
            if _torch.checkpoint_has_read():
                raise RuntimeError(f"a compiled graph changes a ring after a checkpointed block has read one. {USE_AT}")
            report(self._token, "append" if appends else "write")
            return True
        held = (*self._held.values(), self._clock, self._marks) if begins else ()
        return Writes.of(self._token, self._clock).admit(held, appends, begins)

    def _check_read(self, at: object = None) -> None:
        if torch.compiler.is_compiling():
            _torch.checkpoint_has_read(reading=at is None and torch.is_grad_enabled())
            report(self._token, "read", at)
        else:
            Writes.of(self._token, self._clock).read(at)

    def _store(self, k: Tensor, v: Tensor, clock: Tensor, stream_ids: Tensor | None, advance: bool = True) -> None:
        if isinstance(k, Tensor) and isinstance(v, Tensor) and (k.requires_grad or v.requires_grad):
            k, v = k.detach(), v.detach()
        if self._storage is not None:
            check_tensor("k", k, [self.dtype])
        APPEND(self._append_call(k, v, clock, stream_ids, advance))

    def _append_call(self, k: Tensor, v: Tensor, clock: Tensor, ids: Tensor | None, advance: bool = True) -> AppendCall:
        eight_bits: Any = self._key_scales, self._value_scales, self._key_offsets, self._storage, clock is self._clock
        return AppendCall(k, v, self._keys, self._values, clock, ids, *self._geometry[1:], advance, *eight_bits)

    @property
    def _held(self) -> dict[str, Tensor]:
        """Each tensor that has a row for every token and head, by its name in a state."""
        parts = self._keys, self._values, self._key_scales, self._value_scales
        return {name: part for name, part in zip(ROWS + SCALES, parts, strict=True) if part is not None}

    def _for_each_row(self, name: str, value: Any, rows: int) -> Tensor:
        """An int or an integer tensor `[rows]`, as the latter."""
        if not isinstance(value, Tensor):
            check_int(name, value, least=0, most=2**62)
            return self._clock.new_full((rows,), value)
        check_tensor(name, value, INDICES, (rows,), why="one for each batch row", beside=("the ring", self._clock))
        return value

    def _among(self, ids: Tensor) -> Tensor:
        return (torch.arange(self.streams, device=self.device)[:, None] == ids).any(1)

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
        checks.check_stream_values(ids if padding else ids.cpu(), self.streams, padding)
        return ids.to(self.device, torch.int64)

    def _by_slot(self, storage: Tensor) -> Tensor:
        return storage.transpose(1, 2).unflatten(1, (-1, self.frame_tokens))

    def _oldest_first(self, clock: Tensor, marks: Tensor) -> tuple[Tensor, Tensor]:
        """The frame numbers held, in order and then −1 for each unused slot, and the slots that they are in."""
        frames = frames_by_slot(clock, self._slots, self.sink, self.dilation)
        frames = frames.masked_fill((frames >= self.sink) & (frames < marks[:, FLOOR, None]), -1)
        slots = torch.where(frames < 0, clock[:, None], frames).argsort(dim=1, stable=True)
        return frames.gather(1, slots), slots


def _no_offsets(keys: Tensor) -> Any:
    return keys.new_zeros(keys[:, :, 0].shape, dtype=torch.float32) if keys.dtype is torch.int8 else None


def latest_clock(ring: RingKV) -> int:
    """For a tool, whose look at a ring is no read of it. A ring on the meta device counts as full."""
    return ring.window if ring._clock.is_meta else int(ring._clock.max())
