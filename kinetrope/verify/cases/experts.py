"""The three steps of a mixture of experts, and the grouped product on rows that are sorted by expert."""

from typing import ClassVar

import torch
from torch import Tensor

from kinetrope.ops.experts import formula
from kinetrope.verify import builder
from kinetrope.verify.accuracy import outputs_of
from kinetrope.verify.builder import INFOS, Arguments, EightBits, New, OpInfo, OpWorkload, dtype_of_bits, normal
from kinetrope.verify.hard import UNREAD, VALUES
from kinetrope.verify.problem import Filler


def _routed(experts: int, *shape: int) -> Tensor:
    """Every set of inputs is routed alike, so that each costs the same."""
    return torch.randint(experts, shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _ends(like: Tensor, call: Arguments, fill: Filler) -> Tensor:
    rows = len(outputs_of(call["x"])[0])
    return _routed(len(like), rows).bincount(minlength=len(like)).cumsum(0)


def _unread_bytes(used: int, *weights: Tensor) -> int:
    """The bytes of the matrices that no row meets, with their scales."""
    row_bytes = [weight.shape[2] * weight.itemsize + 4 * (weight.itemsize == 1) for weight in weights]
    return sum((len(weight) - used) * weight.shape[1] * size for weight, size in zip(weights, row_bytes, strict=True))


INFOS["route_experts"] = OpInfo(
    formula.route_experts,
    draws={"weight": builder.linear_weight, "bias": normal(std=0.1)},
    variations={
        "past-a-tile": {"tokens": 17, "width": 129, "experts": 24, "count": 3, "groups": 3, "kept_groups": 2},
        "raw-shares": {"normalise": False},
    },
    flops=builder.product_flops,
)
INFOS["expert_mlp"] = OpInfo(
    formula.expert_mlp,
    draws={
        "chosen": lambda like, call, fill: _routed(len(call["down"]), *like.shape),
        # Hard values would overflow the product of gate and up in float16, in any implementation.
        "gate_up": lambda like, call, fill: (
            builder.linear_weight(like, call, fill) / (8 if fill.input in VALUES else 1)
        ),
        "down": builder.linear_weight,
    },
    variations={"one-token": {"tokens": 1, "hidden": 48}, UNREAD: {"tokens": 3, "experts": 9}},
    unread=lambda call: dict.fromkeys(("gate_up", "down"), ~torch.isin(torch.arange(9), call["chosen"])),
    flops=lambda call: 6 * call["chosen"].numel() * call["down"].shape[1:].numel(),
    extra_bytes=lambda call: -_unread_bytes(len(call["chosen"].unique()), call["gate_up"], call["down"]),
    token_axes=lambda call: {"x": 0, "chosen": 0},
    capturable=False,  # the plain loop uploads each expert's tokens
)
INFOS["weighted_sum"] = OpInfo(
    formula.weighted_sum,
    draws={"shares": lambda like, call, fill: normal()(like, call, fill).softmax(1)},
    activations=("values", "base"),
    variations={"past-a-tile": {"tokens": 17, "width": 129, "count": 3}},
    token_axes=lambda call: {"values": 0, "shares": 0, "base": 0},
)
INFOS["grouped_linear"] = OpInfo(
    formula.grouped_linear,
    draws={"weight": builder.linear_weight, "ends": _ends},
    variations={
        "past-a-tile": {"rows": 129, "groups": 1, "inputs": 129, "outputs": 65},
        UNREAD: {"rows": 5, "groups": 9},
    },
    unread=lambda call: {"weight": call["ends"].diff(prepend=call["ends"].new_zeros(1)) == 0},
    flops=builder.product_flops,
    extra_bytes=lambda call: -_unread_bytes(int(call["ends"].unique().count_nonzero()), call["weight"]),
)


class _Mixture(OpWorkload):
    tokens: int
    width: int = 2048
    experts: int = 256
    count: int = 8  # for each token

    pattern = "{tokens}×{width}, {count} of {experts}"
    length_fields: ClassVar[tuple[str, ...]] = ("tokens",)


class Router(_Mixture):
    groups: int = 8
    kept_groups: int = 4

    op = "route_experts"

    def call(self, new: New) -> Arguments:
        given = {"x": new(self.tokens, self.width), "weight": new(self.experts, self.width), "count": self.count}
        bias = new(self.experts, dtype=torch.float32)
        return given | {"bias": bias, "groups": self.groups, "kept_groups": self.kept_groups, "scale": 2.5}


class ExpertMLP(_Mixture):
    hidden: int = 512

    op = "expert_mlp"
    length_fields = ("tokens", "experts")

    def call(self, new: New) -> Arguments:
        x = new(self.tokens, self.width)
        return {
            "x": x,
            "chosen": new(self.tokens, self.count, dtype=torch.int64),
            "gate_up": new(self.experts, 2 * self.hidden, self.width, dtype=dtype_of_bits(self) or x.dtype),
            "down": new(self.experts, self.width, self.hidden, dtype=dtype_of_bits(self) or x.dtype),
        }


class QuantizedExpertMLP(EightBits, ExpertMLP):
    pass


class WeightedSum(_Mixture):
    op = "weighted_sum"

    def call(self, new: New) -> Arguments:
        values, shares = new(self.tokens, self.count, self.width), new(self.tokens, self.count, dtype=torch.float32)
        return {"values": values, "shares": shares, "base": new(self.tokens, self.width)}


class Grouped(OpWorkload):
    rows: int  # pairs of a token and an expert
    groups: int
    inputs: int
    outputs: int

    op = "grouped_linear"
    pattern = "{rows}×{inputs}→{outputs}, {groups} groups"
    length_fields = ("rows", "groups")

    def call(self, new: New) -> Arguments:
        x, weight = new(self.rows, self.inputs), new(self.groups, self.outputs, self.inputs)
        return {"x": x, "weight": weight, "ends": new(self.groups, dtype=torch.int32)}


class QuantizedGrouped(EightBits, Grouped):
    weights_only: bool = False

    def call(self, new: New) -> Arguments:
        given, rounded = super().call(new), ("weight",) if self.weights_only else ("x", "weight")
        return given | {name: given[name].to(dtype_of_bits(self)) for name in rounded} | {"dtype": given["x"].dtype}


_NARROW = {"count": 2, "experts": 3, "width": 200, "hidden": 80}
_ONE_TOKEN = {"tokens": 1, "experts": 8}
_BLOCK = {"rows": 8, "groups": 8}, {"rows": 5, "groups": 3, "outputs": 80}
_PROMPT = {"rows": 512, "groups": 8}, {"rows": 70, "groups": 3, "outputs": 80}
ROWS = [
    ("llada2/gate-up", Grouped(256, 256, 2048, 1024), *_BLOCK),
    ("llada2/down", Grouped(256, 256, 512, 2048), *_BLOCK),
    ("llada2/prompt", Grouped(16384, 256, 2048, 1024), *_PROMPT),
    ("llada2/prompt-int8", QuantizedGrouped(16384, 256, 2048, 1024), *_PROMPT),
    # With many more tokens, float32 and float64 would part on some near tie.
    ("llada2", Router(32), {}, {"tokens": 3}),
    ("llada2", ExpertMLP(32), _ONE_TOKEN, {**_NARROW, "tokens": 3}),
    ("llada2/prompt", ExpertMLP(2048), {"tokens": 64, "experts": 8}, {**_NARROW, "tokens": 25}),
    ("llada2/fp8", QuantizedExpertMLP(32, bits="fp8"), _ONE_TOKEN, {**_NARROW, "tokens": 3, "width": 208}),
    ("llada2", WeightedSum(2048), {"tokens": 256}, {"tokens": 3}),
]
