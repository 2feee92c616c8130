"""Splitting a model over a `torch.distributed` device mesh: its weights, by heads and hidden channels, or its tokens.

A model has `_kv_heads`, and in `_splits` the layers that it cuts for each split that it takes (see also `tokens.py`).
Splitting sends nothing between ranks, so a rank that refuses leaves no other waiting.
"""

import atexit
import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from kinetrope import _torch
from kinetrope._checks import check_choice, check_type
from kinetrope.models.building import Device, check_fits, placement
from kinetrope.models.checkpoint import Share, load_into

Model = TypeVar("Model", bound=nn.Module)
Fetch = Callable[[str, Share | None], Tensor]

if "WORLD_SIZE" in os.environ:  # gloo aborts a rank if its threads still hold tensors as Python shuts down
    atexit.register(time.sleep, 0.2)


class Split(NamedTuple):
    """Along which axis a layer's weight is cut, and how many equal blocks (a fused q, k and v) that axis stacks."""

    dim: int
    blocks: int = 1


OUTPUTS, INPUTS = Split(0), Split(1)
# By the name of a split: how layers are cut, and the ends of their names. They are linear layers, or norms across
# heads, which are given the `mesh`.
Splits = Mapping[str, Mapping[Split, tuple[str, ...]]]
_MODELS = {"weights": "a CausalWan or a NaViT", "tokens": "a CausalWan or a Waypoint"}


def shard(model: Model, mesh: DeviceMesh, split: str = "weights") -> Model:
    """Give this rank its share of a model's work, in place, on the mesh's device.

    Every rank must bring the same weights, and then make the same calls with the same inputs; each gets the whole
    result. `from_pretrained(name, mesh=mesh)` does this without ever holding more than the rank's share.

    Args:
        mesh: one-dimensional, of a size that divides the heads of the keys and values.
        split: "weights", for a `CausalWan` or a `NaViT`, or "tokens", for a `CausalWan` or a `Waypoint`.
    """
    shares = _cut(model, mesh, split)
    if not next(model.parameters()).is_meta:
        model.to(mesh.device_type)
    _join(model, mesh, shares, split)
    return model


def rank_placement(
    device: Device, dtype: torch.dtype | None, mesh: DeviceMesh | None, quant: str | None = None
) -> tuple[torch.device, torch.dtype]:
    """`placement`, where a mesh brings the default device."""
    if mesh is None:
        return placement(device, dtype, quant)
    _check_mesh(mesh)
    device, dtype = placement(mesh.device_type if device is None else device, dtype, quant)
    if device.type not in (mesh.device_type, "meta"):
        raise ValueError(f"device must be of the mesh's type, {mesh.device_type}, got {device}")
    return device, dtype


def load_share(
    model: nn.Module, fetch: Fetch, mesh: DeviceMesh | None, device: torch.device, split: str = "weights"
) -> None:
    """Fill a model that is on the meta device with this rank's share of each tensor: without a mesh, all of it."""
    shares = {} if mesh is None else _cut(model, mesh, split)
    check_fits("the weights", sum(weight.nbytes for weight in model.parameters()), device)
    load_into(model, lambda name: fetch(name, shares.get(name)), device=device)
    if mesh is not None:
        _join(model, mesh, shares, split)


def mean_squares(mesh: DeviceMesh, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Each token's mean square over the heads of all ranks, for tensors `[..., H, D]`, in one all-reduce."""
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    sums = torch.stack([torch.linalg.vector_norm(x, dim=(-2, -1), dtype=wide) for x in tensors]).square()
    channels = tensors[0].shape[-2] * tensors[0].shape[-1] * mesh.size()
    return (_torch.all_reduce_sum(sums, mesh) / channels).unbind()


def _check_mesh(mesh: DeviceMesh) -> None:
    check_type("mesh", mesh, DeviceMesh, "be a DeviceMesh (see init_device_mesh)")
    if mesh.ndim != 1:
        raise ValueError(f"mesh must have one dimension, such as mesh['tp'] of a larger one, got {list(mesh.shape)}")


def _split_layers(model: Any, split: str) -> dict[str, Split]:
    cuts = model._splits[split].items()
    return {path: cut for path, _ in model.named_modules() for cut, ends in cuts if path.endswith(ends)}


def _cut(model: Any, mesh: DeviceMesh, split: str) -> dict[str, Share]:
    """Replace each split parameter by this rank's share, and say which that is."""
    check_choice("split", split, list(_MODELS))
    if split not in getattr(model, "_splits", ()):
        raise TypeError(f"for split={split!r}, model must be {_MODELS[split]}, got {type(model).__name__}")
    if split == "weights" and model.quant is not None:
        raise ValueError(f"a model with quant={model.quant!r} cannot be sharded by its weights: pass split='tokens'")
    _check_mesh(mesh)
    if model.mesh is not None:
        raise ValueError("model must be whole, got one that is already sharded")
    heads, ranks, rank = model._kv_heads, mesh.size(), mesh.get_local_rank()
    if heads % ranks:
        counts = ", ".join(str(count) for count in range(1, heads + 1) if heads % count == 0)
        raise ValueError(f"the number of ranks must divide the model's {heads} heads ({counts}), got {ranks}")

    shares = {}
    for path, (dim, blocks) in _split_layers(model, split).items():
        layer = model.get_submodule(path)
        for name, whole in list(layer.named_parameters()):
            if dim < whole.dim():  # a layer split by inputs keeps its whole bias
                size = whole.shape[dim] // blocks
                each = -(-size // ranks)  # as DTensor cuts a hidden width that does not divide
                share = Share(dim, size, min(rank * each, size), min((rank + 1) * each, size), blocks)
                setattr(layer, name, nn.Parameter(share.of(whole.detach()), whole.requires_grad))
                shares[f"{path}.{name}"] = share
    return shares


def _join(model: Any, mesh: DeviceMesh, shares: Mapping[str, Share], split: str) -> None:
    """Make the shares of all ranks act as one model."""
    model.mesh = mesh
    if split == "tokens":
        model.token_mesh = mesh
        return
    # Imported late: it takes a second, and some builds of torch have none.
    from torch.distributed.tensor import DTensor, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    for path, cut in _split_layers(model, split).items():
        layer = model.get_submodule(path)
        if not isinstance(layer, nn.Linear):
            layer.mesh = mesh
            continue
        for name, local in list(layer.named_parameters()):
            if share := shares.get(f"{path}.{name}"):
                whole = torch.empty((layer.out_features, layer.in_features)[: local.dim()], device="meta")
                spread = DTensor.from_local(local, mesh, [Shard(share.dim)], shape=whole.shape, stride=whole.stride())
                setattr(layer, name, nn.Parameter(spread, local.requires_grad))
        if cut == INPUTS:
            parallelize_module(layer, mesh, RowwiseParallel(), src_data_rank=None)
        else:
            # Unequal shares stay a DTensor as far as the next layer, which could not tell their whole width otherwise.
            equal = layer.out_features % mesh.size() == 0
            parallelize_module(layer, mesh, ColwiseParallel(use_local_output=equal), src_data_rank=None)
        layer.register_forward_hook(_settle)


def _settle(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    """A split layer's output, as a tensor that is plain and its own.

    With gradients it is a view made by a custom function, which autograd forbids an activation to overwrite. Without,
    it may be an all-reduce's promise, which an op would take through torch's dispatcher, planning every call anew.
    """
    return output.clone() if output.requires_grad else _torch.waited_for(output)
