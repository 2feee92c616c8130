"""The formulas of the experts' ops. The products are loops over experts, as the models' own are."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor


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


def expert_mlp(x: Tensor, chosen: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    y = x.new_zeros(*chosen.shape, x.shape[1])
    for expert in chosen[(chosen >= 0) & (chosen < len(down))].unique().tolist():
        tokens, places = (chosen == expert).nonzero().T.to(x.device)
        gate, up = (x[tokens] @ gate_up[expert].T).chunk(2, -1)
        y[tokens, places] = (F.silu(gate) * up) @ down[expert].T
    return y


def weighted_sum(values: Tensor, shares: Tensor, *, base: Tensor | None = None) -> Tensor:
    total = (values * shares[..., None]).sum(1).to(values.dtype)
    return total if base is None else total + base


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    y = x.new_zeros(len(x), weight.shape[1])
    for group, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if start < end or not group:
            y[start:end] = x[start:end] @ weight[group].T
    return y
