"""The three steps of a mixture of experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kinetrope import ops
from kinetrope.bench.peers import COMPILE, absent
from kinetrope.bench.workloads.problem import Case, Filler, Problem, Traits, Workload, bytes_of, make_case


def route_experts(
    x: Tensor,
    weight: Tensor,
    count: int,
    *,
    bias: Tensor | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    normalise: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    scores = (x.to(wide) @ weight.to(wide).T).sigmoid()
    merits = scores if bias is None else scores + bias
    if kept_groups not in (None, groups):
        worth = merits.unflatten(1, (groups, -1)).topk(2).values.sum(-1)
        kept = torch.zeros_like(worth, dtype=torch.bool).scatter(1, worth.topk(kept_groups or groups).indices, True)
        merits = merits.where(kept.repeat_interleave(len(weight) // groups, 1), -torch.inf)
    chosen = merits.topk(count).indices.sort().values
    shares = scores.gather(1, chosen)
    return chosen, scale * (shares / shares.sum(1, keepdim=True) if normalise else shares)


def expert_mlp(x: Tensor, chosen: Sequence[Sequence[int]], gate_up: Tensor, down: Tensor) -> Tensor:
    """One MLP for each expert that has tokens, as the models' own loops over experts make."""
    y = x.new_zeros(len(x), len(chosen[0]), x.shape[1])
    for expert, (tokens, places) in _pairs_of_each(chosen, len(down), x.device).items():
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, -1)
        y[tokens, places] = (F.silu(gate) * up) @ down[expert].T
    return y


def weighted_sum(values: Tensor, shares: Tensor, *, base: Tensor | None = None) -> Tensor:
    total = (values * shares[..., None]).sum(1).to(values.dtype)
    return total if base is None else total + base


@dataclass(frozen=True)
class _Mixture(Workload):
    tokens: int
    width: int = 2048
    experts: int = 256
    count: int = 8  # for each token

    @property
    def shape(self) -> str:
        return f"{self.tokens}×{self.width}, {self.count} of {self.experts}"


@dataclass(frozen=True)
class Router(_Mixture):
    groups: int = 8
    kept_groups: int = 4

    traits = Traits(lengths=("tokens",))

    def build(self, fill: Filler) -> Problem:
        x, weight = fill.normal(self.tokens, self.width), fill.normal(self.experts, self.width, std=self.width**-0.5)
        bias = fill.normal(self.experts, std=0.1, dtype=torch.float32)
        options: dict[str, Any] = {"bias": bias, "groups": self.groups, "kept_groups": self.kept_groups, "scale": 2.5}
        return Problem(
            (x, weight),
            partial(ops.route_experts, count=self.count, **options),
            partial(route_experts, count=self.count, **options),
            least_bytes=bytes_of(x, weight, bias) + (8 + 4) * self.tokens * self.count,
            flops=2 * self.tokens * weight.numel(),
        )


@dataclass(frozen=True)
class ExpertMLP(_Mixture):
    hidden: int = 512

    traits = Traits(lengths=("tokens", "experts"))

    def build(self, fill: Filler) -> Problem:
        x = fill.normal(self.tokens, self.width)
        gate_up = fill.normal(self.experts, 2 * self.hidden, self.width, std=self.width**-0.5)
        down = fill.normal(self.experts, self.width, self.hidden, std=self.hidden**-0.5)
        # Every set of inputs is routed alike, so that each costs the same.
        routed = torch.randint(self.experts, (self.tokens, self.count), generator=torch.Generator().manual_seed(0))
        chosen, on_host = routed.to(fill.device), routed.tolist()
        return Problem(
            (x, gate_up, down),
            lambda x, *weights: ops.expert_mlp(x, chosen, *weights),
            lambda x, *weights: expert_mlp(x, on_host, *weights),
            least_bytes=(1 + self.count) * bytes_of(x) + len(routed.unique()) * bytes_of(gate_up[0], down[0]),
            flops=6 * routed.numel() * self.width * self.hidden,
            peers={COMPILE: absent("would compile one routing into the graph")},
            capturable=False,  # the plain loop uploads each expert's tokens
        )


@dataclass(frozen=True)
class WeightedSum(_Mixture):
    traits = Traits(lengths=("tokens",))

    def build(self, fill: Filler) -> Problem:
        values, base = fill.normal(self.tokens, self.count, self.width), fill.normal(self.tokens, self.width)
        shares = fill.normal(self.tokens, self.count, dtype=torch.float32).softmax(1)
        return Problem(
            (values, base),
            lambda values, base: ops.weighted_sum(values, shares, base=base),
            lambda values, base: weighted_sum(values, shares, base=base),
            least_bytes=bytes_of(values, shares, base, base),
        )


def _pairs_of_each(chosen: Sequence[Sequence[int]], experts: int, device: torch.device) -> dict[int, Tensor]:
    """Each expert's tokens, above its place in their lists."""
    pairs: dict[int, list[tuple[int, int]]] = {}
    for token, ids in enumerate(chosen):
        for place, expert in enumerate(ids):
            pairs.setdefault(expert, []).append((token, place))
    return {expert: torch.tensor(found, device=device).T for expert, found in pairs.items() if 0 <= expert < experts}


def cases() -> Iterator[Case]:
    # With many more tokens, float32 and float64 would part on some near tie.
    yield make_case("route_experts", "llada2", Router(32), {}, {"tokens": 3})
    for name, tokens, few in (("llada2", 32, 3), ("llada2/prompt", 2048, 25)):
        medium, small = {"tokens": tokens // 32, "experts": 8}, {"tokens": few, "count": 2, "experts": 3}
        yield make_case("expert_mlp", name, ExpertMLP(tokens), medium, {**small, "width": 200, "hidden": 80})
    yield make_case("weighted_sum", "llada2", WeightedSum(2048), {"tokens": 256}, {"tokens": 3})
