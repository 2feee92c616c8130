"""The hard inputs that every op gets beside its usual one, which is Gaussian and laid out as its model has it.

Each changes one thing, so that its name says what a failing kernel cannot bear. An op's `variations` add more.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

USUAL, UNREAD, NOT_FINITE = "usual", "unread", ("nan", "inf")

# The variations of an op that works on rows: more of them than a tile holds, and a width beside a power of two.
ROW_EDGES = {"past-a-tile": {"tokens": 65, "width": 129}, "one-token": {"tokens": 1, "width": 1023}}


def _row_numbers(x: Tensor) -> Tensor:
    return torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)


def _large(x: Tensor) -> Tensor:
    """A few massive channels, as transformers have. Their squares overflow float16, and in a wider dtype so do they."""
    x[..., 1::64] *= 2**9 if x.dtype is torch.float16 else 2**17
    return x


def _spoilt(value: float, x: Tensor) -> Tensor:
    """In the middle row, which must show it, as no other may."""
    x[..., :1].masked_fill_(_row_numbers(x) == x.shape[:-1].numel() // 2, value)
    return x


# Each takes the usual values of an activation, and may change them in place.
VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "tiny": lambda x: x * 2**-12,  # whose mean square is far below a norm's eps
    "large": _large,
    "uneven": lambda x: x * 2.0 ** (4 - 4 * (_row_numbers(x) % 5)),
    # ±256 cancels in a variance of one pass, and is beyond an exponential's range either way.
    "offset": lambda x: x + (256 - 512 * (_row_numbers(x) % 2)),
    **{name: partial(_spoilt, float(name)) for name in NOT_FINITE},
    "constant": lambda x: x[..., :1].where(_row_numbers(x) > 0, 0).expand_as(x),  # along each row; the first is zeros
}


def _amid_junk(x: Tensor, start: int, step: int, padding: int) -> Tensor:
    width = step * x.shape[-1]
    junk = x.new_full((*x.shape[:-1], width + padding), torch.nan if x.is_floating_point() else -1)
    return junk[..., start : start + width : step].copy_(x)


def _transposed(x: Tensor) -> Tensor:
    order = *reversed(range(x.dim() - 1)), -1
    return x.permute(order).contiguous().permute(order)


# Each takes any argument with an axis, or a result's gradient.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "strided": lambda x: _amid_junk(x, start=16, step=1, padding=32),
    "misaligned": lambda x: _amid_junk(x, start=1, step=1, padding=3),
    "transposed": _transposed,
    "gaps": lambda x: _amid_junk(x, start=0, step=2, padding=0) if x.dim() > 1 else x,
}


def laid_out(x: Tensor, input: str) -> Tensor:
    return LAYOUTS[input](x) if input in LAYOUTS and x.dim() else x
