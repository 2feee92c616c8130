"""Dense and variable-length attention, and the peers that the ring shares with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from kinetrope import ops
from kinetrope._checks import widened
from kinetrope.bench.accuracy import Function, outputs_of
from kinetrope.bench.peers import Absent, SetUps, library, need_gpu
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case

Visibility = Callable[[Tensor, Tensor], Tensor]  # whether a query, by number, sees a key

_MOST_KEPT_SCORES = 2**24  # of one head; past that, a backward recomputes them
_MOST_SCORES = 2**27  # that are worked out at once: 1 GiB of float64


def block_causal_rule(
    queries: int, keys: int, past: int, block: int | None, window: int | None = None, sink: int = 0, lookahead: int = 0
) -> Visibility:
    """A query sees all of the `past` keys that come first, and what the options leave of the others."""
    if block is None:
        return lambda query, key: key >= 0

    def sees(query: Tensor, key: Tensor) -> Tensor:
        end = past + ((query + (keys - queries)) // block + 1) * block
        seen = (key < past) | (key < end + lookahead)
        return seen if window is None else seen & ((key < sink) | (key >= end - (window - sink)))

    return sees


def block_causal(
    queries: int, keys: int, causal_block: int | None, device: torch.device, past: int = 0, **window: Any
) -> Tensor:
    """That rule as a mask, [queries, past + keys]."""
    sees = block_causal_rule(queries, keys, past, causal_block, **window)
    mask = sees(torch.arange(queries, device=device)[:, None], torch.arange(past + keys, device=device))
    return mask.expand(queries, past + keys)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal_block: int | None = None,
    past: int = 0,
    key_mask: Tensor | None = None,
    softcap: float | None = None,
    sink_q: Tensor | None = None,
    sinks: int = 0,
    return_lse: bool = False,
    **window: Any,
) -> Any:
    """On [..., S, H, D], a head and some queries at a time to bound the memory. The first `past` keys are never
    masked, and the first `sinks` of them meet `sink_q`."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    hidden = None
    if causal_block is not None or key_mask is not None:
        hidden = ~block_causal(q.shape[-3], k.shape[-3] - past, causal_block, q.device, past, **window)
    if hidden is not None and key_mask is not None:
        hidden = hidden | ~key_mask[..., None, :]
        k, v = (x.where(key_mask[..., None, None], 0) for x in (k, v))

    def some_rows(head: int, rows: slice) -> tuple[Tensor, Tensor | None]:
        keys, values = (x[..., head * k.shape[-2] // q.shape[-2], :] for x in (k, v))
        scores = q[..., rows, head, :] @ keys.mT * scale
        if sink_q is not None:
            scores = torch.cat([sink_q[..., rows, head, :] @ keys[..., :sinks, :].mT * scale, scores[..., sinks:]], -1)
        if softcap is not None:
            scores = softcap * (scores / softcap).tanh()
        if hidden is None:
            return scores.softmax(-1) @ values, widened(scores).logsumexp(-1) if return_lse else None
        unseen = hidden[..., rows, :]
        scores = scores.masked_fill(unseen, torch.finfo(q.dtype).min)
        lse = widened(scores).logsumexp(-1).masked_fill(unseen.all(-1), -torch.inf) if return_lse else None
        return scores.softmax(-1).masked_fill(unseen, 0) @ values, lse

    large = q.requires_grad and q.shape[:-2].numel() * k.shape[-3] > _MOST_KEPT_SCORES
    run = partial(checkpoint, some_rows, use_reentrant=False) if large else some_rows
    step = max(_MOST_SCORES // max(k.shape[:-2].numel(), 1), 1)

    def all_heads(start: int) -> tuple[Tensor, Any]:
        outs, lses = zip(*(run(head, slice(start, start + step)) for head in range(q.shape[-2])), strict=True)
        return torch.stack(outs, -2), torch.stack(lses, -1) if return_lse else None

    outs, lses = zip(*map(all_heads, range(0, max(q.shape[-3], 1), step)), strict=True)
    return (torch.cat(outs, -3), torch.cat(lses, -2)) if return_lse else torch.cat(outs, -3)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Sequence[int], k_bounds: Sequence[int], **options: Any
) -> Any:
    spans = [*zip(pairwise(bounds), pairwise(k_bounds), strict=True), ((bounds[-1], len(q)), (0, 0))]
    found = [outputs_of(attention(q[a:b], k[c:d], v[c:d], **options)) for (a, b), (c, d) in spans]
    out, *lse = (torch.cat(each) for each in zip(*found, strict=True))
    return (out, *lse) if lse else out


@dataclass(frozen=True)
class Dense(Workload):
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    batch: int = 1
    causal_block: int | None = None

    traits = Traits(lengths=("batch", "queries", "keys"), attention=True)

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.queries}×{self.heads}×{self.head_dim}, {self.keys} keys"

    @property
    def sliding(self) -> dict[str, int]:
        return {}

    def padding(self) -> list[int] | None:
        """How many keys at the start of each row do not count."""
        return None

    def corner_cases(self) -> list[Workload]:
        """Lengths that end inside a tile, in several samples."""
        return [replace(self, batch=2, queries=131, keys=259)]

    def scores(self) -> int:
        """How many the result depends on, for one head."""
        block, end = self.causal_block, torch.full((self.queries,), self.keys, device="cpu")
        if block is not None:
            end = ((torch.arange(self.keys - self.queries, self.keys, device="cpu") // block + 1) * block).minimum(end)
        skipped = torch.tensor(self.padding() or [0] * self.batch, device="cpu")[:, None]
        return int((end - skipped).clamp(0, self.sliding.get("window")).sum())

    def build(self, fill: Filler) -> Problem:
        q = fill.normal(self.batch, self.queries, self.heads, self.head_dim)
        k, v = (fill.normal(self.batch, self.keys, self.kv_heads, self.head_dim) for _ in range(2))
        block, sizes, padding = self.causal_block, (self.queries, self.keys), self.padding()
        options: dict[str, Any] = {"causal_block": block, **self.sliding}
        mask = None if block is None else block_causal(*sizes, block, fill.device, **self.sliding)
        peers: dict[str, Callable[[], Function]] = {}
        if padding is None:
            peers["flex"] = lambda: flex(q, self.keys, block_causal_rule(*sizes, 0, block, **self.sliding))
            peers["flash-attn"] = lambda: flash_attention(q, block, **self.sliding)
        else:
            counts = torch.arange(self.keys, device=fill.device) >= torch.tensor(padding, device=fill.device)[:, None]
            options["key_mask"] = counts
            mask = counts[:, None, None] if mask is None else mask & counts[:, None, None]
        eager = partial(sdpa, mask=mask)
        return Problem(
            (q, k, v),
            partial(ops.attention, **options),
            partial(attention, **options),
            least_bytes=bytes_of(q, q, k, v),
            flops=4 * self.scores() * self.heads * self.head_dim,
            eager=eager,
            peers={**sdpa_peers(eager, q), **peers},
            backward_kernel=True,
        )


@dataclass(frozen=True)
class SlidingWindow(Dense):
    window: int = 1
    sink: int = 0

    traits = replace(Dense.traits, may_be_zero=("sink",))

    @property
    def shape(self) -> str:
        return f"{super().shape}, window {self.window}"

    @property
    def sliding(self) -> dict[str, int]:
        return {"window": self.window, "sink": self.sink}


@dataclass(frozen=True)
class PaddedBatch(Dense):
    """A prompt's last tokens, in a batch that is padded on the left by up to half."""

    def padding(self) -> list[int]:
        return [row * self.keys // (2 * self.batch) for row in range(self.batch)]


@dataclass(frozen=True)
class Varlen(Workload):
    lengths: tuple[int, ...]
    heads: int
    head_dim: int

    traits = Traits(lengths=("lengths",), may_be_zero=("lengths",), attention=True)

    @property
    def shape(self) -> str:
        return f"{sum(self.lengths)}×{self.heads}×{self.head_dim}, {len(self.lengths)} spans"

    def corner_cases(self) -> list[Workload]:
        return [VarlenWithLse((1, 0, *self.lengths), self.heads, self.head_dim)]

    def build(self, fill: Filler) -> Problem:
        q, k, v = fill.normal(sum(self.lengths), 3, self.heads, self.head_dim).unbind(1)
        bounds = [0, *accumulate(self.lengths)]
        cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=fill.device)

        def span_by_span(*qkv: Tensor) -> Tensor:
            spans = zip(*(x[None].split(list(self.lengths), 1) for x in qkv), strict=True)
            return torch.cat([sdpa(*span) for span in spans], 1)[0]

        return Problem(
            (q, k, v),
            partial(ops.varlen_attention, cu_seqlens=cu_seqlens, max_seqlen=max(self.lengths)),
            partial(varlen_attention, bounds=bounds, k_bounds=bounds),
            least_bytes=bytes_of(q, q, k, v),
            flops=4 * sum(length**2 for length in self.lengths) * self.heads * self.head_dim,
            eager=span_by_span,
            peers=_varlen_peers(span_by_span, q, cu_seqlens, max(self.lengths)),
            backward_kernel=True,
        )


@dataclass(frozen=True)
class VarlenWithLse(Varlen):
    """The backward relies on the log-sum-exp, whichever route gave it."""

    def build(self, fill: Filler) -> Problem:
        problem = super().build(fill)
        return replace(
            problem, op=partial(problem.op, return_lse=True), formula=partial(problem.formula, return_lse=True)
        )


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """SDPA on [B,S,H,D], as a model calls it."""
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=q.shape[2] != k.shape[2]).transpose(1, 2)


def sdpa_peers(eager: Function, q: Tensor) -> SetUps:
    def set_up(back_end: SDPBackend) -> Function:
        if back_end is SDPBackend.CUDNN_ATTENTION:
            need_gpu(q)
        return sdpa_kernel(back_end)(eager)

    return {
        "sdpa-cudnn": partial(set_up, SDPBackend.CUDNN_ATTENTION),
        "sdpa-flash": partial(set_up, SDPBackend.FLASH_ATTENTION),
    }


def flash_attention(q: Tensor, causal_block: int | None, window: int = 0, sink: int = 0) -> Callable[..., Tensor]:
    attend = library("flash_attn", q, "flash_attn_func").flash_attn_func
    if causal_block not in (None, 1) or sink:
        raise Absent("has no block-causal mask, and no sinks")
    return partial(attend, causal=causal_block == 1, window_size=(window - 1, -1))


def flex(q: Tensor, keys: int, sees: Visibility) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, query, key: sees(query, key), None, None, q.shape[1], keys, device=q.device)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = compiled(*heads_first, block_mask=mask, enable_gqa=q.shape[2] != k.shape[2])
        assert isinstance(out, Tensor)
        return out.transpose(1, 2)

    return attend


def _varlen_peers(eager: Function, q: Tensor, cu_seqlens: Tensor, longest: int) -> SetUps:
    def packed(module: str, name: str) -> Function:
        attend = getattr(library(module, q, name), name)
        return lambda q, k, v: attend(q, k, v, cu_seqlens, cu_seqlens, longest, longest)

    def masked() -> Function:
        span = torch.searchsorted(cu_seqlens.long(), torch.arange(len(q), device=q.device), right=True)
        attend = flex(q[None], len(q), lambda query, key: span[query] == span[key])
        return lambda q, k, v: attend(q[None], k[None], v[None])[0]

    return {
        **sdpa_peers(eager, q),
        "varlen": partial(packed, "torch.nn.attention.varlen", "varlen_attn"),
        "flex": masked,
        "flash-attn": partial(packed, "flash_attn", "flash_attn_varlen_func"),
    }


def cases() -> Iterator[Case]:
    two_heads = {"heads": 2, "kv_heads": 2}
    yield make_case(
        "attention",
        "dreamzero/text",
        Dense(1785, 512, 40, 40, 128),
        {"queries": 512, "heads": 8, "kv_heads": 8},
        {"queries": 35, "keys": 70, **two_heads},
    )
    for name, whole in (
        ("flux", Dense(4608, 4608, 24, 24, 128)),
        ("wan", Dense(32760, 32760, 12, 12, 128)),
        ("sd3", Dense(4429, 4429, 24, 24, 64, batch=2)),
    ):
        fewer, few = {"queries": 1024, "keys": 1024, "batch": 1, **two_heads}, {"queries": 130, "keys": 130}
        yield make_case("attention", name, whole, fewer, few | {"heads": 1, "kv_heads": 1})
    yield make_case(
        "attention",
        "llada2/prompt",
        Dense(2048, 2048, 16, 4, 128, causal_block=32),
        {"queries": 512, "keys": 512},
        {"queries": 40, "keys": 100, "heads": 4, "kv_heads": 1},
    )
    yield make_case(
        "attention",
        "smolvlm/window",
        SlidingWindow(8192, 8192, 9, 3, 64, causal_block=1, window=1024),
        {"queries": 2048, "keys": 2048, "window": 256},
        {"queries": 50, "keys": 200, "window": 70, "sink": 3, "heads": 3, "kv_heads": 1},
    )
    yield make_case(
        "attention",
        "smolvlm/padded",
        PaddedBatch(1024, 2048, 9, 3, 64, batch=8, causal_block=1),
        {"queries": 256, "keys": 512, "batch": 4},
        {"queries": 20, "keys": 150, "batch": 2, "heads": 3, "kv_heads": 1},
    )
    # The windows of a 1080p picture; that picture with a 1024-pixel square and a 640×480 one; 112-pixel windows.
    windows = (*[1024] * 4, 320) * 2 + (*[448] * 4, 140)
    for name, real, medium in (
        ("navit/window", Varlen(windows, 16, 96), (1024, 448, 64, 28)),
        ("navit/full", Varlen((10764, 5476, 1564), 16, 96), (1024, 576, 576)),
        ("qwen2.5-vl/window", Varlen((64,) * 168, 16, 80), (64,) * 32),
        ("qwen3-vl", Varlen((10764,), 16, 72), (1024,)),
    ):
        small = (4, 132, 0, 30) if real.head_dim == 96 and max(real.lengths) == 1024 else (20, 70)
        yield make_case("varlen_attention", name, real, {"lengths": medium, "heads": 4}, {"lengths": small, "heads": 1})
