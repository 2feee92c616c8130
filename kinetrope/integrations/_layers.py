"""Other libraries' layers in the ops' terms: RoPE's tables, heads, plain norms, masks, and calls of SDPA."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from kinetrope import _torch, ops
from kinetrope._checks import is_head_dim
from kinetrope._tensors import product_dtype
from kinetrope._torch import write_count

CosSin = Sequence[Tensor]

_SDPA_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"
# Every layer of a forward is given the same mask, and looking at it waits for the device.
_READ = WeakTensorKeyDictionary()


def tables_obstacle(tables: CosSin | None) -> str | None:
    """The op gives its tables no gradient."""
    return "learned RoPE tables" if tables is not None and any(table.requires_grad for table in tables) else None


def leave_unturned(tables: CosSin, before: int = 0, after: int = 0) -> list[Tensor]:
    """cos and sin with more rows, for tokens that have no position."""
    return [F.pad(table, (0, 0, before, after), value=value) for table, value in zip(tables, (1, 0), strict=True)]


def in_heads(projected: Iterable[Tensor], head_dim: int) -> list[Tensor]:
    return [torch.unflatten(x, -1, (-1, head_dim)) for x in projected]


def normalise(x: Tensor, norm: str, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last axis, whatever the others are."""
    rows = x if x.dim() in (2, 3) else x.reshape(-1, x.shape[-1])
    y = ops.adaln(rows, norm=norm, weight=weight, bias=bias, eps=eps)
    return y if rows is x else y.view(x.shape)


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
        options = _read_mask(mask[:, 0], batch, window)
        _READ[mask] = asked, id(layer), options
    return options


def _read_mask(mask: Tensor, batch: int, window: int | None) -> dict[str, Any] | None:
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


def on_the_op(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, **options: Any) -> Tensor | str:
    """Of `[B,S,H,D]`, with SDPA's mask and `attention`'s options. Gives the result, or else why it cannot."""
    if not is_head_dim(q.shape[-1]) or k.shape != v.shape or k.shape[0] != q.shape[0] or q.shape[2] % k.shape[2]:
        return "the op takes no such heads"
    if q.numel() == 0 or (causal and q.shape[1] != k.shape[1]):
        return "it has no queries, or a causal mask that starts at the first key"
    if not all(type(mode).__module__.startswith(("torch.", "kinetrope.")) for mode in _torch.function_modes()):
        return "another tool intercepts SDPA"
    q, k, v = (x.to(product_dtype(x, x.dtype)) for x in (q, k, v))
    options["causal_block"] = 1 if causal else None
    if options["quant"] and not ops.quant_applies(q, causal_block=options["causal_block"]):
        return "this GPU has no 8-bit kernel for its heads, dtype or causal mask"
    if mask is not None:
        if type(mask) is not Tensor or mask.dtype is not torch.bool:
            return "its mask is not boolean"
        mask = mask.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])
        if any(mask.shape[axis] > 1 and mask.stride(axis) for axis in (1, 2)):
            return "its mask is more than padding"
        options["key_mask"] = mask[:, 0, 0]
    return ops.attention(q, k, v, **options)


class Int8Attention(TorchFunctionMode):
    """Takes this thread's calls of SDPA. Outside torch.compile, which loses a mode's attributes, it notes for each
    call why it could not, or else None."""

    def __init__(self) -> None:
        super().__init__()
        self.reasons: list[str | None] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _torch.stock_sdpa:
            given: Any = dict(zip(_SDPA_PARAMETERS, args, strict=False)) | (kwargs or {})
            q, k, v, mask, dropout, causal, scale = (given.get(name) for name in _SDPA_PARAMETERS)
            found: Tensor | str = "it has dropout, or no batch of heads"
            if not dropout and q.dim() == k.dim() == v.dim() == 4:
                q, k, v = (x.transpose(1, 2) for x in (q, k, v))
                found = on_the_op(q, k, v, mask, causal, scale=scale, quant="int8")
            if not torch.compiler.is_compiling():
                self.reasons.append(found if isinstance(found, str) else None)
            if not isinstance(found, str):
                return found.transpose(1, 2)
        return function(*args, **kwargs or {})
