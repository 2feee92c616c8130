"""The RMS norm of queries and keys. It spans all of a token's heads, and so all ranks of a sharded model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope.models.causal_wan.config import CausalWanConfig
from kinetrope.models.parallel import mean_squares
from kinetrope.ops import adaln, rope


class QKNorm(nn.Module):
    """For `[B,S,H,D]`. Without `qk_norm` it has no weight and normalises nothing."""

    def __init__(self, config: CausalWanConfig) -> None:
        super().__init__()
        self.eps = config.eps
        self.weight = nn.Parameter(torch.empty(config.dim)) if config.qk_norm else None
        self.mesh: DeviceMesh | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.weight is None:
            return x
        if self.mesh is None:
            return adaln(x.flatten(2), norm="rms", weight=self.weight, eps=self.eps).view(x.shape)
        # `rope` is the op that takes a mean square from outside. With no angles it only normalises.
        none, (mean,) = x.new_empty(x.shape[1], 0), mean_squares(self.mesh, x)
        return rope(x, None, none, none, norm="token", q_weight=self.weight, eps=self.eps, q_mean_square=mean)[0]


def normalise_and_rotate(
    q: Tensor, k: Tensor, norm_q: QKNorm, norm_k: QKNorm, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    if norm_q.weight is None:
        return rope(q, k, cos, sin, interleaved=True)
    q_mean, k_mean = (None, None) if norm_q.mesh is None else mean_squares(norm_q.mesh, q, k)
    norm: dict[str, Any] = {"norm": "token", "q_weight": norm_q.weight, "k_weight": norm_k.weight, "eps": norm_q.eps}
    return rope(q, k, cos, sin, interleaved=True, q_mean_square=q_mean, k_mean_square=k_mean, **norm)
