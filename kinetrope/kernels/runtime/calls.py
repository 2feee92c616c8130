"""Each op's arguments, spelled out once. Its checks, its twin, its planners and torch's schema all work from these.

The public functions in `kinetrope.ops` say what they mean. A kernel takes its call's tensors first, in this order.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from math import e, log2, pi, sqrt
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

# For each smooth activation, the a and b for which it is x / (1 + 2^(a·x + b·x³)).
EXPONENTS = {
    "silu": (-log2(e), 0.0),
    "gelu_tanh": (-log2(e) * sqrt(8 / pi), -log2(e) * sqrt(8 / pi) * 0.044715),
}
# The largest value of each 8-bit dtype, which a row's largest magnitude becomes.
EIGHT_BITS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
MOST_DECODED_HEADS = 16  # of a group, in the CPU's attention, which keeps their sums on its stack
MOST_EXPERTS = 4096  # a token's scores stay in one warp's registers
LEAST_DIVISOR = 2.0**-126  # so that a row of zeros gives zeros


@dataclass
class RopeCall:
    q: Tensor
    k: Tensor | None
    cos: Tensor
    sin: Tensor
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_mean_square: Tensor | None
    k_mean_square: Tensor | None
    interleaved: bool
    norm: str | None
    eps: float
    # With these it also returns `v + share · (first_v − v)`.
    v: Tensor | None = None
    first_v: Tensor | None = None
    share: Tensor | None = None

    @property
    def sides(self) -> dict[str, tuple[Tensor | None, ...]]:
        return {"q": (self.q, self.q_weight, self.q_mean_square), "k": (self.k, self.k_weight, self.k_mean_square)}


@dataclass
class RopeBackwardCall:
    """For one of q and k."""

    grad: Tensor
    x: Tensor | None  # a bare rotation is undone without its input
    cos: Tensor
    sin: Tensor
    weight: Tensor | None
    mean_square: Tensor | None
    interleaved: bool
    norm: str | None
    eps: float


@dataclass
class AdaLNCall:
    """It returns the new x if there is a branch, and then y if there is a norm: quantised, its values and scales."""

    x: Tensor
    branch: Tensor | None = None
    gate: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    index: Tensor | None = None
    norm: str | None = None
    eps: float = 0.0
    quantize: torch.dtype | None = None

    @property
    def tables(self) -> tuple[Tensor | None, ...]:
        return self.gate, self.scale, self.shift

    def grid_of(self, table: Tensor) -> tuple[int, int]:
        """The samples and frames that a table has rows for, where there is no index."""
        if table.dim() == 1:
            return 1, 1
        if table.dim() == 2:
            return (table.shape[0], 1) if self.x.dim() == 3 else (1, table.shape[0])
        return table.shape[0], table.shape[1]

    def layout_of(self, table: Tensor | None) -> tuple[int, int, int]:
        """A table's stride between samples, its stride between rows, and how many tokens share a row."""
        if table is None:
            return 0, 0, 1
        if self.index is not None:
            return 0, strides_of(table, 1)[0], 1
        samples, frames = self.grid_of(table)
        sample_stride = table.stride(0) if samples > 1 else 0
        if frames <= 1:
            return sample_stride, 0, 1
        return sample_stride, table.stride(self.x.dim() - 2), self.x.shape[-2] // frames

    @property
    def table_rows(self) -> int:
        """How many rows the index chooses from."""
        return next((len(table) for table in self.tables if table is not None and self.index is not None), 1)


@dataclass
class AdaLNBackwardCall(AdaLNCall):
    """Here x is what was normalised or, without a norm, the gradient that came."""

    x_grad: Tensor | None = None
    y_grad: Tensor | None = None
    conditioning_grads: bool = False


@dataclass
class ActivationCall:
    x: Tensor
    up: Tensor | None
    bias: Tensor | None
    function: str
    residual: Tensor | None = None
    quantize: torch.dtype | None = None


@dataclass
class LinearGeluCall:
    x: Tensor
    weight: Tensor
    bias: Tensor


@dataclass
class QuantizeCall:
    """It returns the values, and then the scales."""

    x: Tensor
    quantize: torch.dtype


@dataclass
class QuantizedLinearCall:
    x: Tensor
    x_scales: Tensor
    weight: Tensor
    weight_scales: Tensor
    bias: Tensor | None
    dtype: torch.dtype


@dataclass
class AttentionCall:
    """Dense, unless it has `cu_seqlens` or a ring. It returns the result, and then the log-sum-exp if asked."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    causal_block: int | None
    tf32: bool
    return_lse: bool
    window: int | None  # it and `sink` count a ring's frames, and otherwise tokens
    sink: int
    lookahead: int = 0
    softcap: float | None = None
    score_bound: float | None = None
    key_mask: Tensor | None = None

    cu_seqlens: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen: int = 0
    max_seqlen_k: int = 0

    ring_k: Tensor | None = None
    ring_v: Tensor | None = None
    clock: Tensor | None = None
    marks: Tensor | None = None
    stream_ids: Tensor | None = None
    at: Tensor | None = None
    sink_q: Tensor | None = None
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    extra: int = 0
    frame_tokens: int = 1
    dilation: int = 1
    storage: torch.dtype | None = None  # what the bytes of a ring with scales stand for

    def has_int8_scores(self, architecture: str) -> bool:
        """Whether q is quantised against the past. Only a GeForce's tensor cores gain enough by that."""
        suits = self.q.dtype.itemsize == 2 and self.q.shape[-1] % 32 == 0 and self.sink_q is None
        return self.storage is torch.int8 and architecture in ("sm_89", "sm_120") and suits

    @property
    def lookback(self) -> int:
        """How many frames before the clock a ring is visible, besides its sinks."""
        return max((self.window or 0) - self.sink - (self.k.shape[1] - self.extra) // self.frame_tokens, 0)

    @property
    def kind(self) -> str:
        return "ring" if self.ring_k is not None else "dense" if self.cu_seqlens is None else "varlen"

    @property
    def longest(self) -> tuple[int, int]:
        """The most queries of one sequence, and the most keys that one sees. They only guide the tiling."""
        if self.cu_seqlens is None:
            queries, keys = self.q.shape[1], self.k.shape[1]
        else:
            queries, keys = self.max_seqlen, min(self.max_seqlen_k, self.k.shape[0])
        if self.ring_k is not None:
            return queries, keys + (self.sink + -(-self.lookback // self.dilation)) * self.frame_tokens
        return queries, keys if self.window is None else min(keys, self.window + self.lookahead)

    @property
    def queries_of_a_key_head(self) -> int:
        return self.longest[0] * (self.q.shape[-2] // self.k.shape[-2])

    @property
    def recent(self) -> int | None:
        """How many of the call's own keys a query sees up to its block's end, besides the sinks, if not all."""
        return None if self.window is None or self.ring_k is not None else self.window - self.sink


@dataclass
class AttentionBackwardCall(AttentionCall):
    """It returns the gradients of q, k and v, and then of `sink_q` if there is one."""

    result: Tensor | None = None
    lse: Tensor | None = None
    grad: Tensor | None = None
    lse_grad: Tensor | None = None


@dataclass
class AppendCall:
    k: Tensor
    v: Tensor
    ring_k: Tensor
    ring_v: Tensor
    clock: Tensor
    stream_ids: Tensor | None
    frame_tokens: int
    sink: int
    dilation: int
    advance: bool = True  # the clock
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    storage: torch.dtype | None = None


@dataclass
class PackedShuffleCall:
    x: Tensor
    images: Tensor | None  # each image's first token and width; without it, all are `width` wide
    rows: Tensor | None
    width: int
    factor: int
    order: str
    down: bool  # or else up, which is the backward

    @property
    def shape(self) -> tuple[int, int]:
        """Of the result."""
        tokens, channels, area = *self.x.shape, self.factor * self.factor
        return (tokens // area, channels * area) if self.down else (tokens * area, channels // area)


@dataclass
class ImageShuffleCall:
    """A kernel's x is [N,C,H,W]: dense if channels-last, and otherwise dense along W."""

    x: Tensor
    factor: int
    down: bool
    channels_last: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        *leading, channels, height, width = self.x.shape
        if self.down:
            return *leading, channels * self.factor * self.factor, height // self.factor, width // self.factor
        return *leading, channels // (self.factor * self.factor), height * self.factor, width * self.factor


@dataclass
class ConfidenceCall:
    """It returns the probabilities, and then the tokens."""

    logits: Tensor
    temperature: float

    @property
    def row_axes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The sizes and strides that locate a row, innermost first, with neighbours joined where they can be."""
        sizes: list[int] = []
        strides: list[int] = []
        for size, stride in reversed(list(zip(self.logits.shape[:-1], self.logits.stride(), strict=False))):
            if sizes and stride == sizes[-1] * strides[-1]:
                sizes[-1] *= size
            elif size != 1:
                sizes.append(size)
                strides.append(stride)
        # The outermost size is never read, and passing it would make Triton recompile for some lengths.
        return (*sizes[:-1], 0), tuple(strides) or (0,)


@dataclass
class GroupedCall:
    x: Tensor
    weight: Tensor
    ends: Tensor
    tf32: bool
    dtype: torch.dtype
    x_scales: Tensor | None = None
    weight_scales: Tensor | None = None


@dataclass
class RouterCall:
    """It returns the chosen experts, and then their shares."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    count: int
    groups: int
    kept_groups: int
    normalise: bool
    scale: float


@dataclass
class ExpertCall:
    x: Tensor
    chosen: Tensor
    gate_up: Tensor
    down: Tensor
    tf32: bool
    gate_up_scales: Tensor | None = None
    down_scales: Tensor | None = None


@dataclass
class WeightedSumCall:
    values: Tensor
    shares: Tensor
    base: Tensor | None


def tensor_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind) if field.type in (Tensor, Tensor | None))


def first_tensor(call: Any) -> Tensor:
    """Every call begins with one."""
    return getattr(call, call.__match_args__[0])


def getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    """A function that gives these fields of a call, always as a tuple."""
    return attrgetter(*names) if len(names) > 1 else lambda call: tuple(getattr(call, name) for name in names)


def strides_of(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    """The strides of the `axes` axes before the last, with 0 for an axis that is absent or has one entry."""
    if tensor is None:
        return (0,) * axes
    strides = [0 if size == 1 else step for size, step in zip(tensor.shape[:-1], tensor.stride(), strict=False)]
    return (0,) * (axes - len(strides)) + tuple(strides)
