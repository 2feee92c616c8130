"""The arguments of attention's three kinds, which `kinetrope.ops` explains."""

from dataclasses import dataclass, make_dataclass
from math import e, log2
from typing import Any, ClassVar

import torch
from torch import Tensor

MOST_DECODED_HEADS = 16  # of a group, in the CPU's attention, which keeps their sums on its stack
GEFORCE = ("sm_89", "sm_120")  # whose tensor cores sum in float16 twice as fast as in float32
KEYS_OF_A_SCALE = 128  # in attention with `quant`

_ABSENT: Any = None


@dataclass
class AttentionCall:
    """What all three have. A call returns the result, and then the log-sum-exp if asked."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    causal_block: int | None
    tf32: bool
    return_lse: bool
    score_bound: float | None

    # One kernel serves every kind, and reads these where a kind has no such field.
    kind: ClassVar[str]
    window = softcap = key_mask = cu_seqlens = cu_seqlens_k = stream_ids = at = sink_q = storage = quant = _ABSENT
    sink = lookahead = 0

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries of one sequence, and the most keys that one sees. They only guide the tiling."""
        return self.q.shape[1], self._within_window(self.k.shape[1])

    @property
    def queries_of_a_key_head(self) -> int:
        return self.longest[0] * (self.q.shape[-2] // self.k.shape[-2])

    @property
    def recent(self) -> int | None:
        """How many of the call's own keys a query sees up to its block's end, besides the sinks, if not all."""
        return None if self.window is None else self.window - self.sink

    @property
    def is_bounded(self) -> bool:
        """With no maximum taken off, a weight lies between 2^±(bound · log₂e), and must be normal in q's dtype."""
        most_exponent = 14 if self.q.dtype is torch.float16 else 32
        return self.score_bound is not None and self.score_bound * log2(e) <= most_exponent

    @property
    def is_8bit(self) -> bool:
        return self.storage is not None or self.quant is not None

    def has_int8_scores(self, architecture: str) -> bool:
        """Whether q is quantised against the past. Only a GeForce's tensor cores gain enough by that."""
        suits = self.q.dtype.itemsize == 2 and self.q.shape[-1] % 32 == 0 and self.sink_q is None
        return self.storage is torch.int8 and architecture in GEFORCE and suits

    def _within_window(self, keys: int) -> int:
        return keys if self.window is None else min(keys, self.window + self.lookahead)


@dataclass
class DenseCall(AttentionCall):
    window: int | None = None  # in tokens, as are the next two
    sink: int = 0
    lookahead: int = 0
    softcap: float | None = None
    key_mask: Tensor | None = None
    quant: str | None = None

    kind = "dense"


@dataclass
class VarlenCall(AttentionCall):
    max_seqlen: int
    max_seqlen_k: int
    cu_seqlens: Tensor
    cu_seqlens_k: Tensor
    window: int | None = None  # in tokens, as are the next two
    sink: int = 0
    lookahead: int = 0
    softcap: float | None = None

    kind = "varlen"

    @property
    def longest(self) -> tuple[int, int]:
        return self.max_seqlen, self._within_window(min(self.max_seqlen_k, self.k.shape[0]))


@dataclass
class RingCall(AttentionCall):
    window_frames: int
    frame_tokens: int
    sink_frames: int
    dilation: int
    clock: Tensor
    marks: Tensor
    ring_k: Tensor
    ring_v: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    key_offsets: Tensor | None = None
    storage: torch.dtype | None = None  # what the bytes of a ring with scales stand for
    stream_ids: Tensor | None = None
    at: Tensor | None = None
    sink_q: Tensor | None = None
    extra: int = 0
    quant: str | None = None

    kind = "ring"

    @property
    def lookback(self) -> int:
        """How many frames before the clock are visible, besides the sinks."""
        return max(self.window_frames - self.sink_frames - (self.k.shape[1] - self.extra) // self.frame_tokens, 0)

    @property
    def longest(self) -> tuple[int, int]:
        past = (self.sink_frames + -(-self.lookback // self.dilation)) * self.frame_tokens
        return self.q.shape[1], past + self.k.shape[1]


@dataclass
class PackedCall(AttentionCall):
    """What `packing.py` makes of a call with `quant`."""

    packed: Any

    kind = "packed"


def backward_of(kind: type[AttentionCall]) -> Any:
    """The call of a kind's backward. It returns the gradients of q, k and v, and then of `sink_q` if there is one."""
    added = [(name, Tensor | None, None) for name in ("result", "lse", "grad", "lse_grad")]
    backward = make_dataclass(f"{kind.__name__}Backward", added, bases=(kind,))
    backward.__module__ = __name__  # beside which its planner is found
    return backward
