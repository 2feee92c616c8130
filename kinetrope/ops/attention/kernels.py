"""Attention's two routes on kernels of ours."""

from importlib import import_module

import torch
from torch import Tensor

from kinetrope import _torch
from kinetrope.kernels.attention.call import AttentionCall
from kinetrope.kernels.attention.tiles import HOPPER_TILES
from kinetrope.runtime import HOPPER, Obstacle, Request, Route, architecture
from kinetrope.runtime.route_kinds import kernel_planner, triton_obstacle, triton_route

_HEAD_SIZES = tuple(HOPPER_TILES)
_OTHER_HEAD_SIZE = f"it takes the head sizes {', '.join(map(str, _HEAD_SIZES))}"


def _hopper_obstacle(request: Request) -> Obstacle | None:
    device = request.x.device
    if request.x.is_cpu or architecture(device) != "sm_90":  # no interpreter runs Gluon
        return Obstacle("it needs a GPU of sm_90, such as an H100")
    if (why := _beyond_hopper(request.call)) is not None:
        return Obstacle(why)
    return triton_obstacle(request) or (None if (why := gluon_obstacle(device)) is None else Obstacle(why, ImportError))


def _beyond_hopper(call: AttentionCall) -> str | None:
    if call.quant is not None:
        suits = call.q.dtype.itemsize == 2 and call.q.shape[-1] == 128 and call.causal_block is None
        return None if suits else "in 8 bits it takes bfloat16 and float16 at head size 128, and no causal_block"
    if call.q.dtype.itemsize != 2 or call.storage is not None:
        return "it takes bfloat16 and float16, and no ring of 8 bits"
    if call.causal_block is not None or call.key_mask is not None or call.softcap is not None:
        return "it has no masks and no soft cap"
    if not any(call.q.shape[-1] == size for size in _HEAD_SIZES):
        return _OTHER_HEAD_SIZE
    if not (_suits_tma(call.k) and _suits_tma(call.v)):
        return "TMA needs the strides of k and v to be positive multiples of 16 bytes"
    return None


def _suits_tma(x: Tensor) -> bool:
    if x.stride(-1) != 1 or x.numel() == 0:
        return True  # the one is copied first, and the other never read
    return all(x.shape[axis] == 1 or (x.stride(axis) > 0 and x.stride(axis) % 8 == 0) for axis in range(x.dim() - 1))


@_torch.constant
def gluon_obstacle(device: torch.device) -> str | None:
    """Gluon is experimental, and each release of Triton changes it. Only compiling shows that it still suits."""
    try:
        hopper = import_module("kinetrope.kernels.attention.hopper.forward")
        if device.type == "cuda":
            hopper.compile_sample(device)
    except Exception as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        return f"this Triton's Gluon is missing or has changed ({type(error).__name__}: {str(error).strip()[:200]})"
    return None


GENERAL_KERNEL = triton_route("forward:plan_attention")
HOPPER_KERNEL = Route(
    HOPPER, "Hopper kernel", kernel_planner("hopper.forward:plan_attention"), _hopper_obstacle, opaque=True
)
