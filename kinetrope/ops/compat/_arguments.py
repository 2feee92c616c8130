"""flash-attn's arguments, turned into those of the ops."""

from numbers import Integral
from typing import Any

from torch import Tensor

from kinetrope._checks import FLOATS, check_int, check_shape, check_tensor
from kinetrope._tensors import is_readable

_UNLIMITED = 2**30  # tokens; a constant, so that a new length plans and compiles nothing


def is_on_host(value: object) -> bool:
    return not isinstance(value, Tensor) or is_readable(value)


def longest_span(name: str, value: Any, unread: int) -> int:
    """Callers often pass `lengths.max()`. Reading that would wait for the GPU, so `unread` stands in for it."""
    if not is_on_host(value):
        return unread
    if not isinstance(value, int) and isinstance(value, (Tensor, Integral)):
        value = value.__index__()
    check_int(name, value, least=0)
    return value


def check_packed(name: str, x: Tensor, layout: str) -> None:
    """`layout` says how many tensors x packs, as in "B,S,3,H,D"."""
    check_tensor(name, x, FLOATS, layout)
    check_shape(name, x, (*x.shape[:-3], int(layout.split(",")[-3]), *x.shape[-2:]), why=f"[{layout}]")


def refuse(dropout_p: float = 0.0, **tensors: object) -> None:
    if dropout_p:
        raise ValueError(f"dropout_p is not supported: it must be 0.0, got {dropout_p}")
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ValueError(f"{name} is not supported: it must be None, got a {type(tensor).__name__}")


def sight(causal: bool, window_size: Any) -> dict[str, Any]:
    """The options of `ops.attention` that let a query see `left` keys before its own and `right` after it."""
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if isinstance(sides, (tuple, list)):
        sides = [side.tolist() if isinstance(side, Tensor) else side for side in sides]
    pair = isinstance(sides, list) and len(sides) == 2
    if not pair or not all(isinstance(side, (int, Integral)) and not isinstance(side, bool) for side in sides):
        raise TypeError(f"window_size must be a pair of integers (left, right), got {window_size!r:.80}")
    left, right = min(int(sides[0]), _UNLIMITED), 0 if causal else min(int(sides[1]), _UNLIMITED)
    if left < 0 and right < 0:
        return {}
    return {
        "causal_block": 1,
        "window": None if left < 0 else left + 1,
        "lookahead": _UNLIMITED if right < 0 else right,
    }
