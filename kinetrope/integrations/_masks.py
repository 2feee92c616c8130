"""Telling whether `attention` takes another library's heads, and which of its options give that one's dense mask."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from kinetrope._checks import check_head_dim
from kinetrope._torch import write_count

# Every layer of a forward is given the same mask, and looking at it waits for the device.
_READ = WeakTensorKeyDictionary()


def takes_head_size(head_dim: int) -> bool:
    try:
        check_head_dim("head_dim", head_dim)
    except ValueError:
        return False
    return True


def options_for(
    layer: object, mask: Any, batch: int, window: int | None = None, additive: bool = False
) -> dict[str, Any] | None:
    """For a boolean `[B,1,Sq,Sk]` of padding, causality and perhaps this window. None for any other, and in a graph.

    With `additive`, the mask may instead hold zeros and its dtype's lowest value, as eager attention's does.
    """
    if torch.compiler.is_compiling() or type(mask) is not Tensor or mask.is_meta or mask.requires_grad:
        return None
    if mask.dtype is not torch.bool and not (additive and mask.is_floating_point()):
        return None
    if mask.dim() != 4 or mask.shape[1] != 1 or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    asked = write_count(mask), batch, window
    was, first_reader, options = _READ.get(mask, (None, None, None))
    # In inference mode a write leaves no trace, so the mask is read again when the next forward begins.
    if was != asked or (mask.is_inference() and first_reader == id(layer)):
        options = _read(mask[:, 0], batch, window)
        _READ[mask] = asked, id(layer), options
    return options


def _read(mask: Tensor, batch: int, window: int | None) -> dict[str, Any] | None:
    seen = mask
    if mask.is_floating_point():
        seen, hidden = mask == 0, mask <= torch.finfo(mask.dtype).min
        # Where the lowest value is added to every score, eager attention sees all keys alike.
        if not (seen | hidden).all() or hidden.flatten(1).all(1).any():
            return None
    queries, keys = seen.shape[1:]
    key, key_mask = torch.arange(keys, device=seen.device), seen.any(1)
    own = torch.arange(keys - queries, keys, device=seen.device)[:, None]
    rules: list[tuple[dict[str, Any], Tensor]] = [({}, key >= 0)]
    if queries > 1:
        rules += [({"causal_block": 1}, key <= own)]
        if window is not None:
            rules += [({"causal_block": 1, "window": window}, (key <= own) & (key > own - window))]
    for options, allowed in rules:
        if seen.equal(allowed.expand_as(seen)):
            return options
    for options, allowed in rules:
        if seen.equal((allowed & key_mask[:, None]).expand_as(seen)):
            return options | {"key_mask": key_mask.expand(batch, -1)}
    return None
