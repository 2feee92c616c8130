"""QK norm and RoPE."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.bench import formulas, peers
from kinetrope.bench.accuracy import Tokenwise
from kinetrope.bench.workloads.problem import Filler, Problem, bytes_of

_EPS = 1e-6


@dataclass(frozen=True)
class Rope:
    tokens: int
    heads: int
    kv_heads: int
    head_dim: int
    pairs: int
    batch: int = 1
    interleaved: bool = False
    norm: str | None = None
    weights: bool = False
    fused_qkv: bool = True
    eager_float64: bool = False  # Wan's descendants rotate with complex128 numbers

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.tokens}×{self.heads}+{self.kv_heads}×{self.head_dim}"

    def build(self, fill: Filler) -> Problem:
        counts = (self.heads, self.kv_heads)
        if self.fused_qkv:
            qkv = fill.normal(self.batch, self.tokens, self.heads + 2 * self.kv_heads, self.head_dim)
            q, k, _ = qkv.split([*counts, self.kv_heads], 2)
        else:
            q, k = (fill.normal(self.batch, self.tokens, count, self.head_dim) for count in counts)
        angles = fill.normal(self.batch, self.tokens, self.pairs, std=3, dtype=torch.float32)
        cos, sin = angles.cos(), angles.sin()
        widths = [self.head_dim * (count if self.norm == "token" else 1) for count in counts]
        weights = [fill.normal(width, mean=1, std=0.3) for width in widths] if self.weights else []

        def op(
            q: Tensor, k: Tensor, q_weight: Tensor | None = None, k_weight: Tensor | None = None
        ) -> tuple[Tensor, Tensor]:
            return ops.rope(
                q,
                k,
                cos,
                sin,
                interleaved=self.interleaved,
                norm=self.norm,
                q_weight=q_weight,
                k_weight=k_weight,
                eps=_EPS,
            )

        def normalised(
            q: Tensor, k: Tensor, q_weight: Tensor | None = None, k_weight: Tensor | None = None
        ) -> list[Tensor]:
            return [formulas.qk_norm(x, self.norm, weight, _EPS) for x, weight in ((q, q_weight), (k, k_weight))]

        def formula(*inputs: Tensor, tokens: slice = slice(None)) -> list[Tensor]:
            return [formulas.rotate(x, cos[:, tokens], sin[:, tokens], self.interleaved) for x in normalised(*inputs)]

        turns = torch.complex(cos.double(), sin.double())[:, :, None] if self.eager_float64 else None

        def in_float64(*inputs: Tensor) -> list[Tensor]:
            assert turns is not None
            pairs = [torch.view_as_complex(x.double().unflatten(-1, (-1, 2))) for x in normalised(*inputs)]
            return [torch.view_as_real(x * turns).flatten(-2).to(q.dtype) for x in pairs]

        whole_head = self.interleaved and 2 * self.pairs == self.head_dim
        return Problem(
            (q, k, *weights),
            op,
            formula,
            least_bytes=2 * bytes_of(q, k) + bytes_of(cos, sin, *weights),
            eager=in_float64 if self.eager_float64 and whole_head else None,
            compilable=formula,
            tokenwise=Tokenwise(2, lambda tokens: partial(formula, tokens=tokens)),
            peers=peers.for_rope(normalised, cos, sin, self.interleaved, q),
            backward_kernel=True,
        )
