"""Which of an op's routes was measured to be fastest, on this card, for calls of one kind. A *key* names the kind."""

from operator import index

import torch

from kinetrope import _torch
from kinetrope.kernels.runtime import tuning_file
from kinetrope.kernels.runtime.calls import AttentionCall, QuantizedLinearCall
from kinetrope.kernels.runtime.launch import current_target
from kinetrope.kernels.runtime.targets import Target
from kinetrope.kernels.runtime.tiles import FEW_QUERIES

# By architecture and key, for cards that have no tuning file. An entry is copied from the file that
# `kinetrope tune --routes` wrote on a real card, which is kept in `results/`. No card has given one yet.
SHIPPED: dict[str, dict[str, tuple[str, ...]]] = {}

_FEW_KEYS = 1024  # as in attention to a prompt, where starting a program weighs as much as its loop


def _rankings(target: Target) -> dict[str, tuple[str, ...]]:
    if target.gpu is None:
        return {}
    measured = tuning_file.saved(target.gpu).routes
    return SHIPPED.get(target.name, {}) | {key: ranking.fastest_first for key, ranking in measured.items()}


@_torch.untraced
def ranked_processors(device: torch.device) -> int:
    """The card's processors, or 0 if it has no rankings. Then no key is made, and torch.compile guards on none."""
    target = current_target(device)
    return target.processors if _rankings(target) else 0


@_torch.untraced
def fastest_first(device: torch.device, key: str) -> tuple[str, ...]:
    return _rankings(current_target(device)).get(key, ())


def rejections(device: torch.device, key: str) -> dict[str, str]:
    """The routes that failed any kind of call of this key's op, and why. A race can pass one check by luck."""
    gpu, op = current_target(device).gpu, key.partition("/")[0]
    measured = {} if gpu is None else tuning_file.saved(gpu).routes
    of_this_op = [ranking for other, ranking in measured.items() if other.partition("/")[0] == op]
    return {route: why for ranking in of_this_op for route, why in ranking.rejected.items()}


@_torch.untraced
def rejected(device: torch.device, key: str) -> tuple[str, ...]:
    return tuple(rejections(device, key))


def is_decoding(key: str) -> bool:
    """Such calls are short and often eager, so the host may set their pace."""
    return any(part.endswith("few") for part in key.split("/"))


def bits_of(dtype: torch.dtype | None) -> str:
    return "int8" if dtype is torch.int8 else "fp8" if dtype is torch.float8_e4m3fn else "16-bit"


def attention_load(call: AttentionCall, processors: int) -> str:
    """The part of a key that tiles have too."""
    q = call.q
    if call.queries_of_a_key_head <= FEW_QUERIES:
        load = "few"
    else:
        load = "some" if q.numel() < FEW_QUERIES * processors // 2 * q.shape[-1] else "many"
    return f"{call.kind}-attention/{bits_of(call.storage)}/{index(q.shape[-1])}-{load}"


def attention_key(call: AttentionCall, processors: int, needs_gradients: bool) -> str:
    """Only dense attention has routes that differ in their options, and in their backward."""
    parts = [attention_load(call, processors)]
    if call.q.dtype.itemsize != 2:
        parts.append("wide")
    if call.kind == "dense":
        if call.causal_block is not None:
            parts.append("window" if call.window is not None else "causal" if call.causal_block == 1 else "blocks")
        if call.key_mask is not None:
            parts.append("padded")
        if call.return_lse or call.softcap is not None:
            parts.append("scores")
        if call.k.shape[1] <= _FEW_KEYS:
            parts.append("few-keys")
        if needs_gradients:
            parts.append("training")
    return "/".join(parts)


def quantized_linear_key(call: QuantizedLinearCall) -> str:
    return f"quantized-linear/{bits_of(call.x.dtype)}/{'few' if call.x.shape[0] <= FEW_QUERIES else 'many'}"
