"""Checkpoints that store a weight in FP8, with a scale beside it."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

BLOCK = 128  # the side of a square that shares a scale

_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")  # each multiplies, despite the last one's name
# These serve a product in FP8, or mark the format. The last is computed from the config.
_UNNEEDED = ("input_scale", "scale_input", "input_scale_ub", "comfy_quant", "scaled_fp8", "inv_freq")
# With these, a layer that we cannot read shows it by its tensors. It may be one that the model does not need.
_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "awq", "gptq", "bitsandbytes", "torchao")
_ADVICE = "use an unquantised checkpoint, or one in FP8 with a scale for each tensor, row or block of 128×128"


def find_scales(names: Collection[str]) -> dict[str, str | None]:
    """For each of a file's tensors that a model may ask for, the name of its scale."""
    found: dict[str, str | None] = {name: None for name in names if name.rpartition(".")[2] not in _UNNEEDED}
    for name in names:
        layer, _, part = name.rpartition(".")
        if part in _SCALES and found.get(f"{layer}.weight", name) is None:
            found[f"{layer}.weight"] = name
            del found[name]
    return found


def marker_of(weight: str) -> str:
    """The name of the tensor in which ComfyUI states a weight's format."""
    return f"{weight.removesuffix('weight')}comfy_quant"


def dequantised(name: str, weight: Tensor, scale: Tensor, marker: Tensor | None = None) -> Tensor:
    """In float32, so that it is rounded only once more."""
    if marker is not None:
        stated = json.loads(marker.numpy().tobytes())
        if stated.keys() - {"format", "full_precision_matrix_mult"} or "float8_" not in stated.get("format", ""):
            raise ValueError(f"{name} is quantised as {stated!s:.200}: {_ADVICE}")
    if weight.is_floating_point() and weight.itemsize > 1 and scale.float().eq(1).all():
        return weight  # a layer that the converter left alone
    grid = (*scale.shape, *[1] * (weight.dim() - scale.dim()))
    fits = len(grid) == weight.dim() and all(
        count in (1, size, -(-size // BLOCK)) for count, size in zip(grid, weight.shape, strict=True)
    )
    if not (fits and weight.is_floating_point() and weight.itemsize == 1 and scale.is_floating_point()):
        raise ValueError(f"{name} is {weight.dtype}, with a scale of {scale.dtype} {list(scale.shape)}: {_ADVICE}")
    scale = scale.float().reshape(grid)
    for axis, size in enumerate(weight.shape):
        if 1 < grid[axis] < size:
            scale = scale.index_select(axis, torch.arange(size, device="cpu") // BLOCK)
    return weight.float().mul_(scale)


def check_quantisation(settings: Mapping[str, Any]) -> None:
    """That a config's `quantization_config`, if any, gives the stored tensors no other meaning."""
    known = settings.get("quant_method") in _METHODS
    changed = settings.get("transform_config") or settings.get("weight_scale_semantics")
    if settings and (not known or changed or settings.get("weight_block_size") not in (None, [BLOCK, BLOCK])):
        raise ValueError(f"quantization_config is {settings!s:.200}: {_ADVICE}")
