"""What the attention modules of diffusers' transformers share."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from kinetrope import _torch
from kinetrope.integrations import diffusers_internals as internals
from kinetrope.integrations._layers import CosSin, in_heads, on_the_op
from kinetrope.integrations._methods import CALLED_BY_NAME
from kinetrope.integrations.patching._step import Step, patch_on
from kinetrope.integrations.patching.diffusers_models._blocks import norm_and_rotate, norms_obstacle

USUAL = "hidden_states encoder_hidden_states attention_mask"  # how most of their parameters begin

_NORMS = "norm_q", "norm_k", "norm_added_q", "norm_added_k"
_INLETS = "to_q to_k to_v to_qkv add_q_proj add_k_proj add_v_proj to_added_qkv".split()


def attend(
    attn: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, causal: bool = False, split: bool = True
) -> Tensor:
    """`[B,S,H·D]`, from the op, unless the user has chosen a backend or has put one in the library's place.

    Under diffusers' context parallelism its own backend trades the tokens, unless these keys are not `split`.
    """
    dispatch = getattr(sys.modules[type(attn.processor).__module__], CALLED_BY_NAME, None)  # which SD3 has none of
    method, backend = patch_on(attn), internals.attention_backend(attn.processor)
    parallel = internals.parallel_config(attn.processor) if split else None
    out: Tensor | str = "it has a backend of your choice" if parallel is None else "it is context-parallel"
    if (
        parallel is None
        and F.scaled_dot_product_attention is _torch.stock_sdpa
        and (dispatch is None or dispatch is dispatch_attention_fn)
    ):
        by_default = dispatch is None or (backend is None and internals.default_backend_is_sdpa(attention_dispatch))
        if (by_default or backend == "native") if method.quant else (by_default and mask is None):
            padding = mask[:, None, None] if mask is not None and mask.dim() == 2 and dispatch else mask
            out = on_the_op(q, k, v, padding, causal, quant=method.quant)
    if isinstance(out, str):
        if method.quant:
            method.count(f"left in 16 bits, as {out}")
        if k.shape[2] != q.shape[2]:
            k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        if dispatch is None:
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            out = F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
        else:
            options = {"is_causal": True} if causal else {"attn_mask": mask}
            out = dispatch(q, k, v, backend=backend, parallel_config=parallel, **options)
    return out.flatten(2).to(q.dtype)


def project(attn: Any, x: Any, tables: Any, added: bool = False, fusable: bool = False, halves: bool = False) -> Any:
    """A stream's q, k and v, normalised by head, and rotated in pairs or `halves`. A second stream's are `added`."""
    if fusable and attn.fused_projections:
        projected = (attn.to_added_qkv if added else attn.to_qkv)(x).chunk(3, -1)
    else:
        layers = (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj) if added else (attn.to_q, attn.to_k, attn.to_v)
        projected = [layer(x) for layer in layers]
    q, k, v = in_heads(projected, vars(attn).get("head_dim") or attn.inner_dim // attn.heads)
    norms = (attn.norm_added_q, attn.norm_added_k) if added else (attn.norm_q, attn.norm_k)
    return *norm_and_rotate(q, k, norms, tables, not halves), v


def project_out(attn: Any, x: Tensor) -> Tensor:
    return attn.to_out[1](attn.to_out[0](x))


def halved(tables: CosSin | None, x: Any, rows: slice = slice(None)) -> CosSin | None:
    """Of tables `[S,D]` that hold each angle twice in a row."""
    return None if tables is None else [table[rows, ::2].to(x.device) for table in tables]


def from_complex(turns: Tensor | None) -> CosSin | None:
    return None if turns is None else torch.view_as_real(turns).unbind(-1)


def attend_jointly(attn: Any, streams: Any, mask: Any, order: int = 1, queries: Any = None) -> tuple[Tensor, Tensor]:
    """From the image's q, k and v and the text's, to their projected results. With an `order` of -1 the keys have the
    text first. Any mask of `queries` zeroes the others."""
    q, k, v = (torch.cat(both[::order], 1) for both in zip(*streams, strict=True))
    out = attend(attn, q, k, v, mask) if queries is None else attend(attn, q, k, v, mask) * queries
    outs = out.split([stream[0].shape[1] for stream in streams][::order], 1)
    image, text = (out.contiguous() for out in outs[::order])  # quantised linear layers need dense inputs
    return project_out(attn, image), text if attn.to_add_out is None else attn.to_add_out(text)


def _obstacle(processors: Sequence[type], attn: Any) -> str | None:
    if type(attn.processor) not in processors:
        return f"processor is {type(attn.processor).__name__}"
    return norms_obstacle([name for name in _NORMS if name in _torch.child_slots(attn)], attn)


def step(cls: type[nn.Module], run: Any, *processors: type, inlets: str = "", others: str = "", **fields: Any) -> Step:
    """For a module that may have the usual children, further `inlets` that read its input, and `others`."""
    layers, obstacle = (*_INLETS, *inlets.split()), partial(_obstacle, processors)
    fields = {"reads": ("processor", "norm_q", "norm_k"), "children": ("to_q", "to_k", "to_v")} | fields
    fields["optional_children"] = (*layers, *_NORMS, "to_out", "to_add_out", *others.split())
    return Step("QK-norm with RoPE", cls, run, obstacle=obstacle, inlets=layers, processors=processors, **fields)
