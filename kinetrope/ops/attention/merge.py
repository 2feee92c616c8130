"""Joining attention's results over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kinetrope._checks import FLOATS, check_tensor, check_type
from kinetrope._tensors import without_autocast


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of one call over all the keys, from those of calls over disjoint sets of them.

    It is plain PyTorch on every backend. A query with no keys in any call gives zeros and −inf.

    Args:
        outs: each call's result, `[B,Sq,H,D]` or `[T,H,D]`.
        lses: each call's log-sum-exp, from `return_lse=True`.
    """
    _check(outs, lses)
    with without_autocast(outs[0]):
        stacked = torch.stack(list(lses), -1)
        blind = (stacked == -torch.inf).all(-1, keepdim=True)
        stacked = stacked.masked_fill(blind, 0)  # or its gradient would be NaN
        shares = stacked.softmax(-1).masked_fill(blind, 0).split(1, -1)
        first, *others = (out * share for out, share in zip(outs, shares, strict=True))
        lse = stacked.logsumexp(-1).masked_fill(blind[..., 0], -torch.inf)
        return sum(others, first).to(outs[0].dtype).contiguous(), lse


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    for name, given in (("outs", outs), ("lses", lses)):
        check_type(name, given, (list, tuple), "be a list or tuple of tensors")
    if not len(outs) == len(lses) > 0:
        raise ValueError(
            f"outs and lses must have one entry for each of 1 or more calls, got {len(outs)} and {len(lses)}"
        )
    check_tensor("outs[0]", outs[0], FLOATS, "B,Sq,H,D", "T,H,D")
    dtype, beside = outs[0].dtype, ("outs[0]", outs[0])
    wide = torch.float32, torch.promote_types(dtype, torch.float32)
    for place, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        check_tensor(f"outs[{place}]", out, [dtype], outs[0].shape, why="as outs[0]", beside=beside)
        check_tensor(f"lses[{place}]", lse, wide, out.shape[:-1], why="one for each query and head", beside=beside)
