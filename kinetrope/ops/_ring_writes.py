"""Keeping a ring right under activation checkpointing, which runs a forward again inside the backward.

Autograd numbers its nodes in the order of their making. So a recomputation for node n finds the ring changed if the
last write came after node n was made. A write inside the checkpointed block may come before it, but is then met again.
"""

from math import inf

from kinetrope import _torch

_USE_AT = (
    "Pass ring_attention `at`, the clock of the first forward, and give the ring enough `spare` frames to hold what "
    "that saw; or run the backward before the ring changes."
)


class Writes:
    """When a ring last changed. Code that torch.compile has traced must not call this."""

    def __init__(self) -> None:
        self._last = self._last_but_appends = -inf
        self._begun_in = _torch.running_node()  # a recomputation that makes or resets the whole ring is on its own
        self._read_in: tuple[int, int] | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Writes, ()  # the numbers mean nothing to another ring, or in another process

    def check_read(self, has_at: bool) -> None:
        node = _torch.running_node()
        if node is None or node == self._begun_in:
            return
        if has_at and self._last_but_appends > node[1]:
            raise RuntimeError(
                "a checkpointed ring_attention cannot be repeated: `at` reaches back over appends, but the ring has "
                "been rewound, reset, loaded or given new sinks since. Run the backward before that."
            )
        if not has_at:
            self._read_in = node
            if self._last > node[1]:
                raise RuntimeError(f"the ring has changed since a checkpointed ring_attention first ran. {_USE_AT}")

    def admit(self, appends: bool = False, begins: bool = False) -> bool:
        """Whether a write is to happen. A recomputation's append does not, since the first forward has made it."""
        node = _torch.running_node()
        if node is not None and node != self._begun_in:
            if node == self._read_in:
                raise RuntimeError(f"the ring is changed inside a checkpointed block that reads it. {_USE_AT}")
            if appends:
                return False
            if not begins:
                raise RuntimeError("a checkpointed block may append to a ring, but not rewind it or replace its frames")
            self._begun_in = node
        # A backward may have a thread, and so a numbering, of its own.
        self._last = _torch.next_node_number() if node is None else inf
        if not appends:
            self._last_but_appends = self._last
        return True
