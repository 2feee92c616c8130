"""Keeping a ring right under activation checkpointing, which runs a forward again inside the backward.

Autograd numbers its nodes in the order of their making. So a recomputation for node n finds the ring changed if the
last write came after node n was made. A write inside the checkpointed block may come before it, but is then met again.

Compiled code runs no Python of ours, so each of its reads and writes leaves an operator in the graph that reports it.
"""

from collections.abc import Sequence
from math import inf
from threading import get_ident

import torch
from torch import Tensor

from kinetrope import _torch

USE_AT = (
    "Pass ring_attention `at`, a copy of the clock that is made outside any checkpointed block, take positions from "
    "that too, and give the ring enough `spare` frames to hold what it saw; or run the backward before it changes."
)


class Writes:
    """When a ring last changed. Code that torch.compile has traced calls `report` instead."""

    def __init__(self) -> None:
        self._clock: Tensor | None = None
        self._last = self._last_but_appends = -inf
        self._begun_in = _torch.recomputed_node()  # a recomputation that makes or resets the whole ring is on its own
        self._read_in: tuple[int, int] | None = None
        self._reader, self._read_at = 0, -inf  # the thread of the last forward, whose numbers these are, and its time
        self._version: int | None = None  # the clock's at that time, which shows an exported graph's writes too

    @staticmethod
    def of(token: Tensor, clock: Tensor | None = None) -> "Writes":
        """A graph takes only tensors, and has copies of those that it changes. A ring goes by one that never does."""
        writes: Writes = token.__dict__.get("writes") or token.__dict__.setdefault("writes", Writes())
        if writes._clock is None and clock is not None:
            writes._clock, writes._version = clock, _torch.write_count(clock)
        return writes

    def read(self, at: object = None) -> None:
        """Note a forward's read, or check a recomputation's."""
        node, clock = _torch.recomputed_node(), self._clock
        version = None if clock is None else _torch.write_count(clock)
        if node is None:
            self._note_forward(version)
        elif node != self._begun_in:
            # The ring's own clock has moved on by the time of a recomputation.
            is_clock = isinstance(at, Tensor) and clock is not None and at.untyped_storage() is clock.untyped_storage()
            self._check_recomputation(node, version, has_at=at is not None and not is_clock)

    def _note_forward(self, version: int | None) -> None:
        now = _torch.next_node_number()
        if self._reader != get_ident():
            self._reader, self._last, self._last_but_appends = get_ident(), -inf, -inf
        elif self._last == inf or (version != self._version and self._last < self._read_at):
            # A write at an unknown time since the last read. With gradients off, a reentrant block's node may exist.
            self._last = now if torch.is_grad_enabled() else self._read_at
            self._last_but_appends = min(self._last_but_appends, self._last)
        self._read_at, self._version = now, version

    def _check_recomputation(self, node: tuple[int, int], version: int | None, has_at: bool) -> None:
        if has_at and self._last_but_appends > node[1]:
            raise RuntimeError(
                "a checkpointed ring_attention cannot be repeated: `at` reaches back over appends, but the ring has "
                "been rewound, reset, loaded or given new sinks since. Run the backward before that."
            )
        if not has_at:
            self._read_in = node
            if self._last > node[1] or version != self._version:
                raise RuntimeError(f"the ring has changed since a checkpointed block first read it. {USE_AT}")

    def admit(self, held: Sequence[Tensor], appends: bool = False, begins: bool = False) -> bool:
        """Whether a write is to happen. A recomputation's append does not, since the first forward has made it."""
        node = _torch.recomputed_node()
        if node is not None and node != self._begun_in:
            if node == self._read_in:
                raise RuntimeError(f"the ring is changed inside a checkpointed block that reads it. {USE_AT}")
            if appends:
                return False
            if not begins:
                raise RuntimeError("a checkpointed block may append to a ring, but not rewind it or replace its frames")
            if self._begun_in is None or self._begun_in[0] != node[0]:
                _restore_after_backward(held)
            self._begun_in = node
        # Each thread has a numbering of its own, and a backward may have a thread of its own.
        self._last = _torch.next_node_number() if node is None and get_ident() == self._reader else inf
        if not appends:
            self._last_but_appends = self._last
        return True


def _restore_after_backward(held: Sequence[Tensor]) -> None:
    """A block that begins a ring anew would otherwise leave it wherever its recomputation stopped."""
    copies = [x.clone() for x in held]

    @torch.no_grad()
    def restore() -> None:
        _torch.copy_each(list(held), copies)

    _torch.after_backward(restore)


def report(token: Tensor, access: str, at: object = None) -> None:
    """Have the graph that is being traced tell a ring of a "read", an "append" or another "write" when it runs."""
    if not _torch.is_exporting():
        operator = _REPORT_IN_TRAINING if torch.is_grad_enabled() else _REPORT
        operator(token, access, at is not None, at if isinstance(at, Tensor) else None)


def _reported(token: Tensor, access: str, has_at: bool, at: Tensor | None) -> None:
    writes = Writes.of(token)
    if access == "read":
        writes.read(at if at is not None or not has_at else 0)
    elif _torch.recomputed_node() in (None, writes._begun_in):
        writes.admit((), appends=access == "append")
    else:
        raise RuntimeError("a compiled block would change the ring again under a checkpoint: do that outside the block")


_SIGNATURE = "(Tensor token, str access, bool has_at, Tensor? at) -> ()"
_REPORT = _torch.effect(f"ring_access{_SIGNATURE}", _reported)
# The replay of a CUDA graph would skip it, so Inductor must leave this one out of those.
_REPORT_IN_TRAINING = _torch.effect(f"ring_access_in_training{_SIGNATURE}", _reported, torch.Tag.cudagraph_unsafe)
