"""AdaLN, the gated residual, and the two fused."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope.bench.accuracy import Function, Tokenwise
from kinetrope.bench.peers import Absent, SetUps, library
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case


def rms(x: Tensor, eps: float) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))  # as every model does: squares overflow float16
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def per_token(conditioning: Tensor, x: Tensor, index: Tensor | None) -> Tensor:
    """Conditioning in any of its forms, as something that broadcasts against x."""
    if index is not None:
        return conditioning[index]
    if conditioning.dim() == 4:
        conditioning = conditioning[:, :, 0]
    if conditioning.dim() < x.dim():
        return conditioning.unsqueeze(-2)
    return conditioning.repeat_interleave(x.shape[-2] // max(conditioning.shape[-2], 1), -2)


def adaln(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    norm: str = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    index: Tensor | None = None,
) -> Tensor:
    if norm == "layer":
        weight, bias = (t if t is None else t.to(x.dtype) for t in (weight, bias))
        y = F.layer_norm(x, x.shape[-1:], weight, bias, eps)
    else:
        y = rms(x, eps) if weight is None else rms(x, eps) * weight
        y = y if bias is None else y + bias
    y = y if scale is None else y * (1 + per_token(scale, x, index))
    return (y if shift is None else y + per_token(shift, x, index)).to(x.dtype)


def gated_residual(x: Tensor, branch: Tensor, gate: Tensor | None = None, *, index: Tensor | None = None) -> Tensor:
    return (x + (branch if gate is None else per_token(gate, x, index) * branch)).to(x.dtype)


def residual_adaln(
    x: Tensor, branch: Tensor, gate: Tensor | None = None, *modulation: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    x = gated_residual(x, branch, gate, index=options.get("index"))
    return x, adaln(x, *modulation, **options)


@dataclass(frozen=True)
class AdaLN(Workload):
    tokens: int
    width: int
    batch: int = 1
    norm: str | None = "layer"
    residual: bool = False
    conditioning: str | None = None  # "shared", "sample", "frame" or "index"
    rows: int = 1  # frames, or rows of the indexed table
    weight: bool = False
    bias: bool = False

    traits = Traits(lengths=("batch", "tokens", "rows"))

    @property
    def shape(self) -> str:
        return f"{self.batch}×{self.tokens}×{self.width}"

    def build(self, fill: Filler, quantize: torch.dtype | None = None) -> Problem:
        if self.norm is None and not self.residual:
            raise ValueError("norm may be none only with residual=true")
        given = {"x": fill.normal(self.batch, self.tokens, self.width, mean=0.5)}
        if self.residual:
            given["branch"] = fill.normal(*given["x"].shape)
        if self.conditioning is not None:
            leading = {"shared": (), "sample": (self.batch,), "frame": (self.batch, self.rows), "index": (self.rows,)}
            if self.conditioning not in leading:
                raise ValueError(f"conditioning must be one of {', '.join(leading)} or none, got {self.conditioning!r}")
            table = fill.normal(*leading[self.conditioning], 6, self.width, std=0.5)  # as models hold it
            vectors = ["gate"] * self.residual + ["scale", "shift"] * (self.norm is not None)
            given.update(zip(vectors, table.unbind(-2), strict=False))
        if self.norm is not None:
            given.update(
                {name: fill.normal(self.width, mean=1, std=0.3) for name in ("weight", "bias") if getattr(self, name)}
            )
        index = fill.integers(self.rows, self.tokens).sort().values if self.conditioning == "index" else None

        formula: Any = adaln if not self.residual else gated_residual if self.norm is None else residual_adaln
        options = {} if self.norm is None else {"norm": self.norm}
        names = tuple(given)

        def calling(function: Function, tokens: slice = slice(None)) -> Function:
            call = partial(function, index=None if index is None else index[tokens], **options)
            return lambda *inputs: call(**{name: inputs[place] for place, name in enumerate(names)})

        op, outputs = getattr(ops, formula.__name__), self.residual + (self.norm is not None)
        return Problem(
            tuple(given.values()),
            calling(op if quantize is None else partial(op, quantize=quantize)),
            calling(formula),
            least_bytes=bytes_of(*given.values(), index) + outputs * bytes_of(given["x"]),
            tokenwise=None if self.conditioning == "frame" else Tokenwise(1 + self.residual, partial(calling, formula)),
            peers=_peers(list(given), self.norm, given["x"]),
            backward_kernel=True,
        )


def _peers(names: list[str], norm: str | None, x: Tensor) -> SetUps:
    def liger() -> Function:
        functional = library("liger_kernel.transformers.functional", x)
        if names == ["x", "weight"] and norm == "rms":
            return lambda x, weight: functional.liger_rms_norm(x, weight, 1e-6)
        if names == ["x", "weight", "bias"] and norm == "layer":
            return lambda x, weight, bias: functional.liger_layer_norm(x, weight, bias, 1e-6)
        raise Absent("is timed for plain norms only")

    return {"liger": liger}


def cases() -> Iterator[Case]:
    models = {
        "waypoint": AdaLN(512, 2048, norm="rms", conditioning="shared"),
        "dreamzero": AdaLN(1785, 5120, conditioning="index", rows=2),
        "navit": AdaLN(10764, 1536, weight=True, bias=True),
        "h3": AdaLN(59008, 5376, norm="rms", conditioning="index", rows=12, weight=True),
        "llada2": AdaLN(32, 2048, norm="rms", weight=True),
        "qwen3": AdaLN(4096, 5120, norm="rms", weight=True),
        "flux": AdaLN(4608, 3072, batch=2, conditioning="sample"),
        "self-forcing": AdaLN(4680, 1536, conditioning="frame", rows=3),
    }
    for op in ("adaln", "gated_residual", "residual_adaln"):
        for name, real in models.items():
            if op == "gated_residual" and name not in ("waypoint", "dreamzero", "h3"):
                continue
            if op == "residual_adaln" and name == "qwen3":
                continue
            real = replace(real, residual=op != "adaln", norm=None if op == "gated_residual" else real.norm)
            rows = min(real.rows, 3)
            yield make_case(op, name, real, {"tokens": min(real.tokens, 513)}, {"tokens": 3, "batch": 2, "rows": rows})
