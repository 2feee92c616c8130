"""Sequence parallelism, as in DeepSpeed's Ulysses: a rank has a share of the tokens, but in attention of the heads.

A rank's gradients are such that their mean over the ranks is one process's, since FSDP takes a mean.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope import _torch
from kinetrope._tensors import needs_gradients


class TokenShare(NamedTuple):
    """This rank's part in a pass of so many `tokens`. Without a mesh, each method returns what it is given."""

    mesh: DeviceMesh | None = None
    tokens: int = 0

    def own(self, x: Tensor) -> Tensor:
        """Of `[B, tokens, …]`. Zeros fill up the last shares, so that all ranks run one program."""
        if self.mesh is None:
            return x
        return self._by_rank(x)[:, self.mesh.get_local_rank()].contiguous()

    def whole(self, x: Tensor) -> Tensor:
        """The opposite of `own`, on every rank."""
        return x if self.mesh is None else Gather.apply(x, self.mesh, 1)[:, : self.tokens]

    def to_heads(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """From `[B, share, H, D]` to `[B, tokens, H / ranks, D]`, all in one all-to-all."""
        if self.mesh is None:
            return tensors
        parts = [x.unflatten(2, (self.mesh.size(), -1)).transpose(0, 2) for x in tensors]
        joined = _torch.all_to_all(torch.cat(parts, 3), self.mesh).flatten(0, 1)[: self.tokens].transpose(0, 1)
        return joined.split([part.shape[3] for part in parts], 2)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The opposite of `to_heads`."""
        if self.mesh is None:
            return x
        return _torch.all_to_all(self._by_rank(x).movedim(0, 2), self.mesh).transpose(0, 2).flatten(2, 3)

    def _by_rank(self, x: Tensor) -> Tensor:
        assert self.mesh is not None
        if lacking := -self.tokens % self.mesh.size():
            x = F.pad(x, (0, 0) * (x.dim() - 2) + (0, lacking))
        return x.unflatten(1, (self.mesh.size(), -1))


class Gather(torch.autograd.Function):
    """Every rank goes on alike from its result, so the backward need send nothing to sum their gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mesh: DeviceMesh, dim: int) -> Tensor:
        ctx.mesh, ctx.dim = mesh, dim
        return _torch.all_gather(x.movedim(dim, 0).contiguous(), mesh).movedim(0, dim).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ranks = ctx.mesh.size()
        return ranks * gradient.chunk(ranks, ctx.dim)[ctx.mesh.get_local_rank()], None, None


def shared(x: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """An input that every rank has whole, and whose gradient every rank then gets whole."""
    if mesh is not None and needs_gradients(x):
        x = x.view_as(x)
        x.register_hook(partial(_mean, mesh))
    return x


@_torch.never_compiled
def average_gradients(model: nn.Module, mesh: DeviceMesh) -> None:
    """Of the weights for which FSDP does not. Asked before each pass, since an adapter may have come since the last."""
    left_to_fsdp = vars(model).setdefault("_left_to_fsdp", set())  # by name, as it swaps their tensors
    for name, weight in model.named_parameters():
        if not weight.requires_grad or name in left_to_fsdp:
            continue
        if (theirs := getattr(weight, "device_mesh", None)) is None:
            _torch.hook_once(weight, partial(_mean, mesh))
        elif torch.isin(mesh.mesh, theirs.mesh).all():
            left_to_fsdp.add(name)
        else:
            raise ValueError("fully_shard's mesh must include all the ranks over which the tokens are split")


def _mean(mesh: DeviceMesh, gradient: Tensor) -> Tensor:
    return _torch.waited_for(_torch.all_reduce_sum(gradient / mesh.size(), mesh))
