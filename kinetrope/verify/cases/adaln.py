"""AdaLN, the gated residual, and the two fused."""

from dataclasses import replace

import torch
from torch import Tensor

from kinetrope.ops.adaln import formula
from kinetrope.verify.builder import INFOS, Arguments, EightBits, New, OpInfo, OpWorkload, dtype_of_bits, normal
from kinetrope.verify.hard import ROW_EDGES, UNREAD
from kinetrope.verify.problem import Filler

_TABLES = ("gate", "scale", "shift")


def _tables(call: Arguments) -> dict[str, Tensor]:
    return {name: call[name] for name in _TABLES if name in call}


def _index(like: Tensor, call: Arguments, fill: Filler) -> Tensor:
    index = fill.integers(next(map(len, _tables(call).values()), 1), *like.shape)
    return index if fill.input == UNREAD else index.sort().values  # as in a model, whose frames come in order


def _token_axes(call: Arguments) -> dict[str, int]:
    """A table without an index may have a row for each token."""
    axis, tables = call["x"].dim() - 2, {} if "index" in call else _tables(call)
    each = [name for name, x in tables.items() if x.dim() > axis + 1 and x.shape[axis] == call["x"].shape[axis]]
    return {"x": -2, "branch": -2, "index": -1} | dict.fromkeys(each, axis)


def _unread(call: Arguments) -> dict[str, Tensor]:
    rows = torch.arange(_VARIATIONS[UNREAD]["rows"], device=call["index"].device)
    return dict.fromkeys(_tables(call), ~torch.isin(rows, call["index"]))


_VARIATIONS: dict[str, Arguments] = {
    "samples": {"batch": 3, "conditioning": "sample"},
    "frames": {"tokens": 4, "conditioning": "frame", "rows": 2},
    "each-token": {"tokens": 3, "conditioning": "frame", "rows": 3},
    UNREAD: {"tokens": 3, "conditioning": "index", "rows": 9, "index": lambda call: call["x"][..., 0].long()},
    **{name: {"batch": 1, "rows": 1, **sizes} for name, sizes in ROW_EDGES.items()},
}
_OF_A_NORM: dict[str, Arguments] = {"eps": {"eps": 0.1}, "affine": {"weight": True, "bias": True}}
for _formula in (formula.adaln, formula.gated_residual, formula.residual_adaln):
    INFOS[_formula.__name__] = OpInfo(
        _formula,
        draws={"x": normal(mean=0.5), "weight": normal(1, 0.3), "bias": normal(1, 0.3), "index": _index}
        | dict.fromkeys(_TABLES, normal(std=0.5)),
        activations=("x", "branch"),
        variations=_VARIATIONS if _formula is formula.gated_residual else _VARIATIONS | _OF_A_NORM,
        unread=_unread,
        token_axes=_token_axes,
        is_tokenwise=lambda call: call["x"].dim() == 3 and all(x.dim() < 3 for x in _tables(call).values()),
        backward_kernel=True,
    )


class AdaLN(OpWorkload):
    tokens: int
    width: int
    batch: int = 1
    norm: str | None = "layer"
    residual: bool = False
    conditioning: str | None = None  # "shared", "sample", "frame" or "index"
    rows: int = 1  # frames, or rows of the indexed table
    weight: bool = False
    bias: bool = False

    pattern, length_fields = "{batch}×{tokens}×{width}", ("batch", "tokens", "rows")

    @property
    def op(self) -> str:
        return "adaln" if not self.residual else "gated_residual" if self.norm is None else "residual_adaln"

    def call(self, new: New) -> Arguments:
        if self.norm is None and (not self.residual or dtype_of_bits(self)):
            raise ValueError("norm may be none only with residual=true, and without 8 bits")
        streams = ("x", "branch")[: 1 + self.residual]
        given: Arguments = {name: new(self.batch, self.tokens, self.width) for name in streams}
        if self.conditioning is not None:
            leading = {"shared": (), "sample": (self.batch,), "frame": (self.batch, self.rows), "index": (self.rows,)}
            if self.conditioning not in leading:
                raise ValueError(f"conditioning must be one of {', '.join(leading)} or none, got {self.conditioning!r}")
            table = new(*leading[self.conditioning], 6, self.width)  # as models hold it
            vectors = ["gate"] * self.residual + ["scale", "shift"] * (self.norm is not None)
            given.update(zip(vectors, table.unbind(-2), strict=False))
        if self.norm is not None:
            given |= {name: new(self.width) for name in ("weight", "bias") if getattr(self, name)}
            given |= {"norm": self.norm, "quantize": dtype_of_bits(self)}
        return given | ({"index": new(self.tokens, dtype=torch.int64)} if self.conditioning == "index" else {})


class QuantizingAdaLN(EightBits, AdaLN):
    pass


_NORMS = {
    "waypoint": AdaLN(512, 2048, norm="rms", conditioning="shared"),
    "dreamzero": AdaLN(1785, 5120, conditioning="index", rows=2),
    "navit": AdaLN(10764, 1536, weight=True, bias=True),
    "h3": AdaLN(59008, 5376, norm="rms", conditioning="index", rows=12, weight=True),
    "llada2": AdaLN(32, 2048, norm="rms", weight=True),
    "qwen3": AdaLN(4096, 5120, norm="rms", weight=True),
    "flux": AdaLN(4608, 3072, batch=2, conditioning="sample"),
    "self-forcing": AdaLN(4680, 1536, conditioning="frame", rows=3),
}
_GATED = "waypoint", "dreamzero", "h3", "flux", "self-forcing"
_GATES = {name: replace(_NORMS[name], norm=None, residual=True) for name in _GATED}
_BOTH = {name: replace(real, residual=True) for name, real in _NORMS.items() if name != "qwen3"}
_QUANTIZING = QuantizingAdaLN(512, 2048, norm="rms", residual=True, conditioning="shared")
ROWS = [
    *(
        (name, real, {"tokens": min(real.tokens, 513)}, {"tokens": 3, "batch": 2, "rows": min(real.rows, 3)})
        for name, real in (*_NORMS.items(), *_GATES.items(), *_BOTH.items())
    ),
    ("dreamzero/int8", QuantizingAdaLN(1785, 5120, conditioning="index", rows=2), {"tokens": 513}, {"tokens": 3}),
    ("waypoint/int8", _QUANTIZING, {}, {"tokens": 3}),
    ("waypoint/fp8", replace(_QUANTIZING, bits="fp8"), {}, {"tokens": 3}),
]
