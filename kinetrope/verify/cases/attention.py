"""Dense and variable-length attention."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kinetrope._checks import check_int
from kinetrope.ops.attention import formula
from kinetrope.verify.builder import INFOS, Arguments, Int8Scores, New, OpInfo, OpWorkload, normal, quant_if_rounding
from kinetrope.verify.hard import UNREAD
from kinetrope.verify.problem import Filler

_MOST_EMPTY_SPANS = 1024  # which pad a batch. Each span is a step of a loop on the host.


def _padding(key_mask: Tensor) -> Tensor:
    """How many keys at the start of each row do not count: up to half, as in a batch of prompts."""
    batch, keys = key_mask.shape
    if batch == 1 or key_mask.stride(0) == 0:  # a mask that hid nothing would check nothing
        return torch.tensor([[keys // 4]], device="cpu")
    return torch.arange(batch, device="cpu")[:, None] * keys // (2 * batch)


def _key_mask(like: Tensor, call: Arguments, fill: Filler) -> Tensor:
    return torch.arange(like.shape[1], device=fill.device) >= _padding(like).to(fill.device)


def _keys(like: Tensor, call: Arguments, fill: Filler) -> Tensor:
    """With a bias, an offset in a query moves all its scores one way."""
    return normal(mean=0.5 * (fill.input == "offset"))(like, call, fill)


def _dense_flops(call: Arguments) -> int:
    """Of the scores that the result depends on."""
    (batch, queries, heads, head_dim), keys = call["q"].shape, call["k"].shape[1]
    block, end = call.get("causal_block"), torch.full((batch, queries), keys, device="cpu")
    if block is not None:
        end = ((torch.arange(keys - queries, keys, device="cpu") // block + 1) * block).minimum(end)
    skipped = _padding(call["key_mask"]) if "key_mask" in call else 0
    return 4 * int((end - skipped).clamp(0, call.get("window")).sum()) * heads * head_dim


def _boundaries(name: str, side: str, like: Tensor, call: Arguments, fill: Filler) -> Tensor:
    """Where they are not given, the spans are equal."""
    tokens, spans = len(call[side]), len(like) - 1
    check_int(f"with {tokens} tokens, the spans of {name}", spans, 1, min(tokens + _MOST_EMPTY_SPANS, 2**20))
    return torch.arange(spans + 1, device="cpu") * tokens // spans if like.is_meta else like


def _lengths(call: Arguments, suffix: str = "") -> Tensor:
    return call[f"cu_seqlens{suffix}" if "cu_seqlens_k" in call else "cu_seqlens"].long().diff()


def _varlen_flops(call: Arguments) -> int:
    keys = _lengths(call, "_k").clamp(0, call.get("window"))
    return 4 * int((_lengths(call) * keys).sum()) * call["q"].shape[1:].numel()


def _few_spans(call: Arguments) -> Iterator[Arguments]:
    two = {name: torch.empty_like(x[:3], device="meta") for name, x in call.items() if name.startswith("cu_seqlens")}
    keys = 5 if len(call["k"]) == len(call["q"]) else 11
    yield call | two | {"q": call["q"][:5], "k": call["k"][:keys], "v": call["v"][:keys]}


_OPTIONS: dict[str, Arguments] = {
    "scale": {"scale": 0.03},
    "causal": {"causal_block": 1},
    "window": {"causal_block": 4, "window": 24, "sink": 3},
    "lookahead": {"causal_block": 4, "lookahead": 5},
    "softcap": {"softcap": 1.5},
    "score-bound": {"score_bound": 8.0},
    "lse": {"return_lse": True},
}
_OTHER_SPANS = torch.tensor([0, 33, 45], dtype=torch.int32, device="cpu")
_FEW = {"queries": 9, "keys": 70}
INFOS["attention"] = OpInfo(
    formula.attention,
    draws={"k": _keys, "key_mask": _key_mask, "quant": quant_if_rounding},
    activations=("q", "v"),
    variations={
        "samples": {"batch": 2, "heads": 4, "kv_heads": 2, **_FEW},
        "past-a-tile": {"batch": 2, "queries": 129, "keys": 257},
        "one-token": {"queries": 1, "keys": 127, "head_dim": 40},
        "no-keys": {"queries": 40, "keys": 33, "causal_block": 1},  # for the first queries
        UNREAD: {"batch": 2, **_FEW, "key_mask": lambda call: call["k"][..., 0, 0].bool()},
        **{name: {"queries": 35, "keys": 70, **options} for name, options in _OPTIONS.items()},
    },
    unread=lambda call: dict.fromkeys("kv", ~call["key_mask"]),
    flops=_dense_flops,
    token_axes=lambda call: {"q": 1, "k": 1, "v": 1, "key_mask": 1},
    backward_kernel=True,
)
INFOS["varlen_attention"] = OpInfo(
    formula.varlen_attention,
    draws={
        "k": _keys,
        "cu_seqlens": partial(_boundaries, "cu_seqlens", "q"),
        "cu_seqlens_k": partial(_boundaries, "cu_seqlens_k", "k"),
        "max_seqlen": lambda like, call, fill: int(_lengths(call).max()),
        "max_seqlen_k": lambda like, call, fill: int(_lengths(call, "_k").max()),
    },
    activations=("q", "v"),
    variations={
        "past-a-tile": {"lengths": (1, 129, 0, 63)},
        "other-keys": {"lengths": (5, 40), "cu_seqlens_k": _OTHER_SPANS, "max_seqlen_k": 33},
        **{name: {"lengths": (5, 40), **options} for name, options in _OPTIONS.items()},
    },
    flops=_varlen_flops,
    shortened=_few_spans,
    backward_kernel=True,
)


class Dense(OpWorkload):
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    batch: int = 1
    causal_block: int | None = None

    op, pattern = "attention", "{batch}×{queries}×{heads}×{head_dim}, {keys} keys"
    length_fields = ("batch", "queries", "keys")

    def call(self, new: New) -> Arguments:
        k, v = new(2, self.batch, self.keys, self.kv_heads, self.head_dim)
        q = new(self.batch, self.queries, self.heads, self.head_dim)
        return {"q": q, "k": k, "v": v, "causal_block": self.causal_block}


class SlidingWindow(Dense):
    window: int = 1
    sink: int = 0

    pattern, may_be_zero = Dense.pattern + ", window {window}", ("sink",)

    def call(self, new: New) -> Arguments:
        return super().call(new) | {"window": self.window, "sink": self.sink}


class PaddedBatch(Dense):
    """A prompt's last tokens, in a batch that is padded on the left."""

    def call(self, new: New) -> Arguments:
        return super().call(new) | {"key_mask": new(self.batch, self.keys, dtype=torch.bool)}


class Int8Dense(Int8Scores, Dense):
    pass


class Int8Padded(Int8Scores, PaddedBatch):
    pass


class Varlen(OpWorkload):
    lengths: tuple[int, ...]
    heads: int
    head_dim: int

    op, length_fields, may_be_zero = "varlen_attention", ("lengths",), ("lengths",)

    @property
    def shape(self) -> str:
        return f"{sum(self.lengths)}×{self.heads}×{self.head_dim}, {len(self.lengths)} spans"

    def call(self, new: New) -> Arguments:
        q, k, v = new(sum(self.lengths), 3, self.heads, self.head_dim).unbind(1)
        cu_seqlens = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device="cpu")
        return {"q": q, "k": k, "v": v, "cu_seqlens": cu_seqlens, "max_seqlen": max(self.lengths)}


_TWO_HEADS, _ONE_HEAD = {"heads": 2, "kv_heads": 2}, {"heads": 1, "kv_heads": 1}
_SHORTER = {"queries": 1024, "keys": 1024, "batch": 1, **_TWO_HEADS}, {"queries": 130, "keys": 130, **_ONE_HEAD}
_INT8 = _SHORTER[0], _SHORTER[1] | {"queries": 20}
_TWO_SPANS = {"lengths": (20, 70), "heads": 1}
_TEXT = {"queries": 512, "heads": 8, "kv_heads": 8}, {"queries": 35, "keys": 70, **_TWO_HEADS}
_PROMPT = {"queries": 512, "keys": 512}, {"queries": 40, "keys": 100, "heads": 4, "kv_heads": 1}
_TRIO = {"heads": 3, "kv_heads": 1}
_WINDOW = {"queries": 2048, "keys": 2048, "window": 256}, {"queries": 50, "keys": 200, "window": 70, "sink": 3, **_TRIO}
_PADDED = {"queries": 256, "keys": 512, "batch": 4}, {"queries": 20, "keys": 150, "batch": 2, **_TRIO}
ROWS = [
    ("dreamzero/text", Dense(1785, 512, 40, 40, 128), *_TEXT),
    ("flux", Dense(4608, 4608, 24, 24, 128), *_SHORTER),
    ("wan", Dense(32760, 32760, 12, 12, 128), *_SHORTER),
    (
        "wan/text",
        Dense(32760, 512, 12, 12, 128),
        {"queries": 2048, **_TWO_HEADS},
        {"queries": 70, "keys": 40, **_ONE_HEAD},
    ),
    ("flux/int8", Int8Dense(4608, 4608, 24, 24, 128), *_INT8),
    ("wan/int8", Int8Dense(32760, 32760, 12, 12, 128), _SHORTER[0], {"queries": 70, "keys": 530, **_ONE_HEAD}),
    ("qwen-image/int8-padded", Int8Padded(7017, 7017, 24, 24, 128, batch=2), *_INT8),
    ("sd3", Dense(4429, 4429, 24, 24, 64, batch=2), *_SHORTER),
    ("llada2/prompt", Dense(2048, 2048, 16, 4, 128, causal_block=32), *_PROMPT),
    ("smolvlm/window", SlidingWindow(8192, 8192, 9, 3, 64, causal_block=1, window=1024), *_WINDOW),
    ("smolvlm/padded", PaddedBatch(1024, 2048, 9, 3, 64, batch=8, causal_block=1), *_PADDED),
    # The windows of a 1080p picture; that picture with a 1024-pixel square and a 640×480 one; 112-pixel windows.
    (
        "navit/window",
        Varlen((*[1024] * 4, 320) * 2 + (*[448] * 4, 140), 16, 96),
        {"lengths": (1024, 448, 64, 28), "heads": 4},
        {"lengths": (4, 132, 0, 30), "heads": 1},
    ),
    ("navit/full", Varlen((10764, 5476, 1564), 16, 96), {"lengths": (1024, 576, 576), "heads": 4}, _TWO_SPANS),
    ("qwen2.5-vl/window", Varlen((64,) * 168, 16, 80), {"lengths": (64,) * 32, "heads": 4}, _TWO_SPANS),
    ("qwen3-vl", Varlen((10764,), 16, 72), {"lengths": (1024,), "heads": 4}, _TWO_SPANS),
]
