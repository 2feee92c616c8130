"""diffusers' norms, folded into the op before or after them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from diffusers.models.normalization import FP32LayerNorm, RMSNorm
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations._methods import is_hooked
from kinetrope.integrations.patching._layers import normalise

_LAYER_NORMS, _RMS_NORMS = (nn.LayerNorm, FP32LayerNorm), (nn.RMSNorm, RMSNorm)
_OWN_RMS_NORMS = {"Cosmos3NemotronRMSNorm": 0, "Krea2RMSNorm": 1}  # and what each adds to its weight


def norms_obstacle(paths: Sequence[str], module: Any) -> str | None:
    """Why an op cannot take these children's place. An op reads a norm's weights, and never calls it, nor a module
    that holds it."""
    for path in paths:
        *holders, norm = (reduce(getattr, path.split(".")[: depth + 1], module) for depth in range(path.count(".") + 1))
        if norm is None or type(norm) is nn.Identity:
            continue
        kind, is_own = type(norm), type(norm).__name__ in _OWN_RMS_NORMS and norm.__module__.startswith("diffusers.")
        if not (is_own or kind in (*_LAYER_NORMS, *_RMS_NORMS)) or norm.eps is None:
            return f"norm of another kind ({kind.__name__})"
        if not is_own and len(norm.dim if kind is RMSNorm else norm.normalized_shape) != 1:
            return "norm over several axes"
        if is_hooked(norm) or any(is_hooked(holder, within=False) for holder in holders):
            return "hook on a norm"
    return None


def folded(norm: Any) -> dict[str, Any]:
    """The arguments with which `adaln` computes this module."""
    kind = "layer" if type(norm) in _LAYER_NORMS else "rms"
    weight = norm.weight + 1 if _OWN_RMS_NORMS.get(type(norm).__name__) else norm.weight
    return {"norm": kind, "weight": weight, "bias": getattr(norm, "bias", None), "eps": norm.eps}


def normed(x: Tensor, norm: Any, over: str = "head") -> Tensor:
    if norm is None or type(norm) is nn.Identity:
        return x
    return normalise(x if over == "head" else x.flatten(2), **folded(norm)).view(x.shape)


def norm_and_rotate(q: Tensor, k: Any, norms: Any, tables: Any, interleaved: bool = True, over: str = "head") -> Any:
    """q and any k are `[B,S,H,D]`, and each has its norm. Without tables, they are only normalised."""
    found = [folded(norm) for norm in norms if norm is not None and type(norm) is not nn.Identity]
    plain = [x["weight"] for x in found if x["norm"] == "rms" and x["bias"] is None and x["eps"] == found[0]["eps"]]
    if tables is not None and len(plain) == len(norms):  # which is all that `rope` can fuse
        weights = dict(zip(("q_weight", "k_weight"), plain, strict=False), eps=found[0]["eps"])
        return ops.rope(q, k, tables[0], tables[1], interleaved=interleaved, norm=over, **weights)
    q, k = normed(q, norms[0], over), None if k is None else normed(k, norms[1], over)
    return (q, k) if tables is None else ops.rope(q, k, tables[0], tables[1], interleaved=interleaved)
