"""Dense and variable-length attention, and the peers that the ring shares with them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kinetrope import ops
from kinetrope.bench.accuracy import Function
from kinetrope.bench.peers import Absent, SetUps, library, need_gpu
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case

Visibility = Callable[[Tensor, Tensor], Tensor]  # whether a query, by number, sees a key


def block_causal_rule(queries: int, keys: int, past: int, block: int | None) -> Visibility:
    """A query sees all of the `past` keys that come first, and what `block` leaves of the others."""
    if block is None:
        return lambda query, key: key >= 0
    return lambda query, key: (key < past) | ((key - past) // block <= (query + (keys - queries)) // block)


def block_causal(queries: int, keys: int, causal_block: int, device: torch.device, past: int = 0) -> Tensor:
    """That rule as a mask, [queries, past + keys]."""
    sees = block_causal_rule(queries, keys, past, causal_block)
    return sees(torch.arange(queries, device=device)[:, None], torch.arange(past + keys, device=device))


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, causal_block: int | None = None, past: int = 0
) -> Tensor:
    """On [..., S, H, D], a head at a time to bound the memory. The first `past` keys are never masked."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    group = q.shape[-2] // k.shape[-2]
    heads = []
    for head in range(q.shape[-2]):
        scores = q[..., head, :] @ k[..., head // group, :].mT * scale
        if causal_block is None:
            weights = scores.softmax(-1)
        else:
            hidden = ~block_causal(q.shape[-3], k.shape[-3] - past, causal_block, q.device, past)
            weights = scores.masked_fill(hidden, torch.finfo(q.dtype).min).softmax(-1).masked_fill(hidden, 0)
        heads.append(weights @ v[..., head // group, :])
    return torch.stack(heads, -2)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bounds: Sequence[int],
    k_bounds: Sequence[int],
    *,
    scale: float | None = None,
    causal_block: int | None = None,
) -> Tensor:
    spans = zip(pairwise(bounds), pairwise(k_bounds), strict=True)
    outputs = [attention(q[a:b], k[c:d], v[c:d], scale=scale, causal_block=causal_block) for (a, b), (c, d) in spans]
    return torch.cat([*outputs, torch.zeros_like(q[bounds[-1] :])])


@dataclass(frozen=True)
class Dense(Workload):
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    batch: int = 1
    causal_block: int | None = None

    traits = Traits(lengths=("batch", "queries", "keys"), attention=True, tensor_cores=True)

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.queries}×{self.heads}×{self.head_dim}, {self.keys} keys"

    def build(self, fill: Filler) -> Problem:
        q = fill.normal(self.batch, self.queries, self.heads, self.head_dim)
        k, v = (fill.normal(self.batch, self.keys, self.kv_heads, self.head_dim) for _ in range(2))
        mask, scores = None, self.queries * self.keys
        if self.causal_block is not None:
            block = self.causal_block
            mask = block_causal(self.queries, self.keys, block, fill.device)
            scores = sum(
                min(max(p // block + 1, 0) * block, self.keys) for p in range(self.keys - self.queries, self.keys)
            )
        eager = partial(sdpa, mask=mask)
        return Problem(
            (q, k, v),
            partial(ops.attention, causal_block=self.causal_block),
            partial(attention, causal_block=self.causal_block),
            least_bytes=bytes_of(q, q, k, v),
            flops=4 * self.batch * scores * self.heads * self.head_dim,
            eager=eager,
            peers={
                **sdpa_peers(eager, q),
                "flex": lambda: flex(q, self.keys, block_causal_rule(self.queries, self.keys, 0, self.causal_block)),
                "flash-attn": lambda: flash_attention(q, self.causal_block),
            },
        )


@dataclass(frozen=True)
class Varlen(Workload):
    lengths: tuple[int, ...]
    heads: int
    head_dim: int

    traits = Traits(
        lengths=("lengths",),
        may_be_zero=("lengths",),
        attention=True,
        tensor_cores=True,
        largest_cases=("varlen_attention:navit/window",),
    )

    @property
    def shape(self) -> str:
        return f"{sum(self.lengths)}×{self.heads}×{self.head_dim}, {len(self.lengths)} spans"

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


def flash_attention(q: Tensor, causal_block: int | None) -> Callable[..., Tensor]:
    attend = library("flash_attn", q).flash_attn_func
    if causal_block not in (None, 1):
        raise Absent("has no block-causal mask")
    return partial(attend, causal=causal_block == 1)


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
        attend = getattr(library(module, q), name)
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
    yield make_case(
        "attention",
        "llada2/prompt",
        Dense(2048, 2048, 16, 4, 128, causal_block=32),
        {"queries": 512, "keys": 512},
        {"queries": 40, "keys": 100, "heads": 4, "kv_heads": 1},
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
