"""Dense and variable-length attention."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.bench import formulas, peers
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of


@dataclass(frozen=True)
class Dense:
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    batch: int = 1
    causal_block: int | None = None

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.queries}×{self.heads}×{self.head_dim}, {self.keys} keys"

    def build(self, fill: Filler) -> Problem:
        q = fill.normal(self.batch, self.queries, self.heads, self.head_dim)
        k, v = (fill.normal(self.batch, self.keys, self.kv_heads, self.head_dim) for _ in range(2))
        mask, scores = None, self.queries * self.keys
        if self.causal_block is not None:
            block = self.causal_block
            mask = formulas.block_causal(self.queries, self.keys, block, fill.device)
            scores = sum(
                min(max(p // block + 1, 0) * block, self.keys) for p in range(self.keys - self.queries, self.keys)
            )
        eager = partial(peers.sdpa, mask=mask)
        return Problem(
            (q, k, v),
            partial(ops.attention, causal_block=self.causal_block),
            partial(formulas.attention, causal_block=self.causal_block),
            least_bytes=bytes_of(q, q, k, v),
            flops=4 * self.batch * scores * self.heads * self.head_dim,
            eager=eager,
            peers=peers.for_dense(eager, q, self.keys, self.causal_block),
        )


@dataclass(frozen=True)
class Varlen:
    lengths: tuple[int, ...]
    heads: int
    head_dim: int

    @property
    def shape(self) -> str:
        return f"{sum(self.lengths)}×{self.heads}×{self.head_dim}, {len(self.lengths)} spans"

    def build(self, fill: Filler) -> Problem:
        q, k, v = fill.normal(sum(self.lengths), 3, self.heads, self.head_dim).unbind(1)
        bounds = [0, *accumulate(self.lengths)]
        cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=fill.device)

        def span_by_span(*qkv: Tensor) -> Tensor:
            spans = zip(*(x[None].split(list(self.lengths), 1) for x in qkv), strict=True)
            return torch.cat([peers.sdpa(*span) for span in spans], 1)[0]

        return Problem(
            (q, k, v),
            partial(ops.varlen_attention, cu_seqlens=cu_seqlens, max_seqlen=max(self.lengths)),
            partial(formulas.varlen_attention, bounds=bounds, k_bounds=bounds),
            least_bytes=bytes_of(q, q, k, v),
            flops=4 * sum(length**2 for length in self.lengths) * self.heads * self.head_dim,
            eager=span_by_span,
            peers=peers.for_varlen(span_by_span, q, cu_seqlens, max(self.lengths)),
        )
