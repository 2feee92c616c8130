"""QK norm and RoPE."""

import torch
from torch import Tensor

from kinetrope.ops.rope import formula
from kinetrope.verify.builder import INFOS, Arguments, Draw, New, OpInfo, OpWorkload, normal

_MEAN_SQUARES = ("q_mean_square", "k_mean_square")
_DRAWS: dict[str, Draw] = {
    "cos": lambda like, call, fill: normal(std=3)(like, call, fill).cos(),
    "sin": lambda like, call, fill: _sines(call["cos"], normal()(like, call, fill)),
    **dict.fromkeys(("q_weight", "k_weight"), normal(1, 0.3)),
    **dict.fromkeys(_MEAN_SQUARES, lambda like, call, fill: fill.normal(*like.shape, dtype=torch.float32).abs() + 0.5),
}


def _sines(cos: Tensor, signs: Tensor) -> Tensor:
    return (1 - cos[tuple(map(slice, signs.shape))].square()).sqrt().to(signs.dtype).copysign(signs)


def _by_head(call: Arguments) -> Tensor:
    return torch.stack([call["cos"]] * 2, 2)


def _token_axes(call: Arguments) -> dict[str, int]:
    tables = dict.fromkeys(("cos", "sin"), -3 if call["cos"].dim() == 4 else -2)
    return dict.fromkeys(("q", "k", "v", "first_v"), -3) | tables | dict.fromkeys(_MEAN_SQUARES, -1)


_VARIATIONS: dict[str, Arguments] = {
    "samples": {"batch": 3, "heads": 4, "kv_heads": 2},
    "shared-table": {"batch": 2, "cos": lambda call: call["cos"][0], "sin": lambda call: call["sin"][0]},
    "tables-by-head": {"heads": 2, "kv_heads": 2} | dict.fromkeys(("cos", "sin"), _by_head),
    "past-a-tile": {"tokens": 33, "batch": 1, "heads": 3, "kv_heads": 1},
    "few-pairs": {"pairs": 3},
    "halves": {"interleaved": False},
    "eps": {"norm": "head", "weights": True, "eps": 0.1},
}
_SPLIT = {"mean-squares": {"norm": "token"} | dict.fromkeys(_MEAN_SQUARES, lambda call: call["q"][..., 0, 0].float())}
for _formula in (formula.rope, formula.rope_with_value_residual):
    INFOS[_formula.__name__] = OpInfo(
        _formula,
        _DRAWS,
        constants=("cos", "sin", "share"),
        activations=("q", "k", "v"),
        variations=_VARIATIONS | _SPLIT if _formula is formula.rope else _VARIATIONS,
        token_axes=_token_axes,
        is_tokenwise=lambda call: call["q"].dim() == 4 and "q_mean_square" not in call,
        backward_kernel=True,
    )


class Rope(OpWorkload):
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

    op, pattern = "rope", "{batch}×{tokens}×{heads}+{kv_heads}×{head_dim}"
    length_fields, may_be_zero = ("batch", "tokens"), ("pairs",)

    def call(self, new: New) -> Arguments:
        counts = [self.heads, self.kv_heads, self.kv_heads]
        if self.fused_qkv:
            q, k, _ = new(self.batch, self.tokens, sum(counts), self.head_dim).split(counts, 2)
        else:
            q, k, _ = (new(self.batch, self.tokens, count, self.head_dim) for count in counts)
        cos, sin = new(2, self.batch, self.tokens, self.pairs, dtype=torch.float32)
        given = {"q": q, "k": k, "cos": cos, "sin": sin, "interleaved": self.interleaved, "norm": self.norm}
        for name, count in zip(("q_weight", "k_weight") if self.weights else (), counts, strict=False):
            given[name] = new(self.head_dim * (count if self.norm == "token" else 1))
        return given


class ValueResidual(Rope):
    op = "rope_with_value_residual"

    def call(self, new: New) -> Arguments:
        given = super().call(new)
        return given | {"v": given["k"], "first_v": given["k"], "share": new(())}


_MODELS = {
    "waypoint": Rope(512, 32, 16, 64, 32, interleaved=True, norm="head"),
    "dreamzero": Rope(1785, 40, 40, 128, 64, interleaved=True, norm="token", weights=True, eager_float64=True),
    "navit": Rope(10764, 16, 16, 96, 48),
    "h3": Rope(59008, 56, 56, 128, 48, norm="head", weights=True, fused_qkv=False),
    "llada2": Rope(32, 16, 4, 128, 32, norm="head", weights=True),
    "qwen2.5-vl": Rope(10764, 16, 16, 80, 40),
    "wan": Rope(32760, 12, 12, 128, 64, interleaved=True, norm="token", weights=True, fused_qkv=False),
    "flux": Rope(4608, 24, 24, 128, 64, interleaved=True, norm="head", weights=True, fused_qkv=False),
    "qwen3-vl": Rope(10764, 16, 16, 72, 36),
}
ROWS = [
    (name, real, {"tokens": min(real.tokens, 512)}, {"tokens": 3, "batch": 1 if real.weights else 2})
    for name, real in [*_MODELS.items(), ("waypoint", ValueResidual(**vars(_MODELS["waypoint"])))]
]
