"""QK norm and RoPE."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.bench.accuracy import Function, Tokenwise
from kinetrope.bench.peers import Absent, SetUps, library
from kinetrope.bench.workloads.adaln import rms
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case

_EPS = 1e-6


def qk_norm(x: Tensor, norm: str | None, weight: Tensor | None, eps: float) -> Tensor:
    if norm is None:
        return x
    y = rms(x.flatten(-2) if norm == "token" else x, eps)
    return (y if weight is None else y * weight).to(x.dtype).reshape(x.shape)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    cos, sin = (table.to(x.dtype) if table.dim() == 4 else table.to(x.dtype)[..., None, :] for table in (cos, sin))
    if interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)
    else:
        a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
        turned = torch.cat((a * cos - b * sin, a * sin + b * cos), -1)
    return turned if 2 * pairs == x.shape[-1] else torch.cat((turned, x[..., 2 * pairs :]), -1)


def rope(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    norm: str | None = None,
    eps: float = 1e-6,
    **given: Tensor | None,
) -> list[Tensor | None]:
    """With the op's own arguments."""

    def side(x: Tensor, weight: Tensor | None, mean_square: Tensor | None) -> Tensor:
        if mean_square is None:
            return qk_norm(x, norm, weight, eps)
        x = (x * torch.rsqrt(mean_square + eps)[..., None, None]).to(x.dtype)
        return x if weight is None else (x * weight.view(x.shape[-2:])).to(x.dtype)

    sides = {name: x for name, x in (("q", q), ("k", k)) if x is not None}
    normalised = (side(x, given.get(f"{name}_weight"), given.get(f"{name}_mean_square")) for name, x in sides.items())
    return [*(rotate(x, cos, sin, interleaved) for x in normalised), *[None] * (k is None)]


def rotate_in_float64(x: Tensor, turns: Tensor) -> Tensor:
    """As Wan's descendants do, with `turns` in complex128."""
    return torch.view_as_real(torch.view_as_complex(x.double().unflatten(-1, (-1, 2))) * turns).flatten(-2).to(x.dtype)


@dataclass(frozen=True)
class Rope(Workload):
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

    traits = Traits(lengths=("batch", "tokens"), may_be_zero=("pairs",))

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

        def op(q: Tensor, k: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
            q_weight, k_weight = weights or (None, None)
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

        def normalised(q: Tensor, k: Tensor, *weights: Tensor) -> list[Tensor]:
            q_weight, k_weight = weights or (None, None)
            return [qk_norm(q, self.norm, q_weight, _EPS), qk_norm(k, self.norm, k_weight, _EPS)]

        def formula(*inputs: Tensor, tokens: slice = slice(None)) -> list[Tensor]:
            return [rotate(x, cos[:, tokens], sin[:, tokens], self.interleaved) for x in normalised(*inputs)]

        turns = torch.complex(cos.double(), sin.double())[:, :, None] if self.eager_float64 else None

        def in_float64(*inputs: Tensor) -> list[Tensor]:
            assert turns is not None
            return [rotate_in_float64(x, turns) for x in normalised(*inputs)]

        whole_head = self.interleaved and 2 * self.pairs == self.head_dim
        return Problem(
            (q, k, *weights),
            op,
            formula,
            least_bytes=2 * bytes_of(q, k) + bytes_of(cos, sin, *weights),
            eager=in_float64 if self.eager_float64 and whole_head else None,
            compilable=formula,
            tokenwise=Tokenwise(2, lambda tokens: partial(formula, tokens=tokens)),
            peers=_peers(normalised, cos, sin, self.interleaved, q),
            backward_kernel=True,
        )


@dataclass(frozen=True)
class ValueResidual(Rope):
    traits = Traits(lengths=("batch", "tokens"), may_be_zero=("pairs",))

    def build(self, fill: Filler) -> Problem:
        qkv = fill.normal(self.batch, self.tokens, self.heads + 3 * self.kv_heads, self.head_dim)
        q, *others = qkv.split([self.heads, *[self.kv_heads] * 3], 2)
        angles = fill.normal(self.batch, self.tokens, self.pairs, std=3, dtype=torch.float32)
        cos, sin, share = angles.cos(), angles.sin(), fill.normal()
        options: dict[str, Any] = {"interleaved": self.interleaved, "norm": self.norm, "eps": _EPS}

        def formula(q: Tensor, k: Tensor, v: Tensor, first_v: Tensor) -> list[Tensor]:
            rotated = [rotate(qk_norm(x, self.norm, None, _EPS), cos, sin, self.interleaved) for x in (q, k)]
            return [*rotated, v.lerp(first_v, share.to(v.dtype))]

        return Problem(
            (q, *others),
            lambda q, k, v, first_v: ops.rope_with_value_residual(q, k, v, cos, sin, first_v, share, **options),
            formula,
            least_bytes=bytes_of(qkv, q, *others[:2], cos, sin),
            backward_kernel=True,
        )


def _peers(normalised: Callable[..., list[Tensor]], cos: Tensor, sin: Tensor, interleaved: bool, q: Tensor) -> SetUps:
    def flash_attn() -> Function:
        rotary = library("flash_attn.layers.rotary", q)
        if len(cos) > 1:
            raise Absent("takes one table for the batch")
        tables = cos[0].to(q.dtype), sin[0].to(q.dtype)
        return lambda *inputs: [rotary.apply_rotary_emb(x, *tables, interleaved) for x in normalised(*inputs)]

    def liger() -> Function:
        rope = library("liger_kernel.transformers.rope", q)
        if interleaved or 2 * cos.shape[-1] != q.shape[-1]:
            raise Absent("rotates only whole heads, in halves")
        tables = [torch.cat([table, table], -1).to(q.dtype) for table in (cos, sin)]

        def rotate_copies(*inputs: Tensor) -> list[Tensor]:
            # It overwrites contiguous inputs and copies the others, so it gets its one copy here.
            copies = [x.clone(memory_format=torch.contiguous_format).transpose(1, 2) for x in normalised(*inputs)]
            return [x.transpose(1, 2) for x in rope.liger_rotary_pos_emb(*copies, *tables)]

        return rotate_copies

    return {"flash-attn": flash_attn, "liger": liger}


def cases() -> Iterator[Case]:
    for name, real in {
        "waypoint": Rope(512, 32, 16, 64, 32, interleaved=True, norm="head"),
        "dreamzero": Rope(1785, 40, 40, 128, 64, interleaved=True, norm="token", weights=True, eager_float64=True),
        "navit": Rope(10764, 16, 16, 96, 48),
        "h3": Rope(59008, 56, 56, 128, 48, norm="head", weights=True, fused_qkv=False),
        "llada2": Rope(32, 16, 4, 128, 32, norm="head", weights=True),
        "qwen2.5-vl": Rope(10764, 16, 16, 80, 40),
        "qwen3-vl": Rope(10764, 16, 16, 72, 36),
    }.items():
        small = {"tokens": 3, "batch": 1 if real.weights else 2}
        yield make_case("rope", name, real, {"tokens": min(real.tokens, 512)}, small)
    mixing = ValueResidual(512, 32, 16, 64, 32, interleaved=True, norm="head")
    yield make_case("rope_with_value_residual", "waypoint", mixing, {}, {"tokens": 3, "batch": 2})
