"""Running on `ops.attention` what a model would run on torch's SDPA."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kinetrope import _torch, ops
from kinetrope._tensors import product_dtype
from kinetrope.integrations._masks import takes_head_size

_PARAMETERS = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"


def on_the_op(q: Tensor, k: Tensor, v: Tensor, mask: Any, causal: bool, **options: Any) -> Tensor | str:
    """Of `[B,S,H,D]`, with SDPA's mask and `attention`'s options. Gives the result, or else why it cannot."""
    if not takes_head_size(q.shape[-1]) or k.shape != v.shape or k.shape[0] != q.shape[0] or q.shape[2] % k.shape[2]:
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
            given: Any = dict(zip(_PARAMETERS, args, strict=False)) | (kwargs or {})
            q, k, v, mask, dropout, causal, scale = (given.get(name) for name in _PARAMETERS)
            found: Tensor | str = "it has dropout, or no batch of heads"
            if not dropout and q.dim() == k.dim() == v.dim() == 4:
                q, k, v = (x.transpose(1, 2) for x in (q, k, v))
                found = on_the_op(q, k, v, mask, causal, scale=scale, quant="int8")
            if not torch.compiler.is_compiling():
                self.reasons.append(found if isinstance(found, str) else None)
            if not isinstance(found, str):
                return found.transpose(1, 2)
        return function(*args, **kwargs or {})
