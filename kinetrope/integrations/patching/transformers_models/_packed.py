"""What vision towers over packed images share: half-split RoPE, then attention within each image or window."""

import operator
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import _torch, ops
from kinetrope.integrations.patching._layers import in_heads
from kinetrope.integrations.patching._step import Decline, Miniature, Step
from kinetrope.integrations.patching.transformers_models import _shared as shared

# A clip and an image, neither square, with windows that the edges cut short.
_MINIATURE_GRIDS = ((2, 2, 6), (1, 6, 4))


def packed_attention(cls: type[nn.Module], *, fused: bool) -> Step:
    """The step for layers that project with one `qkv` if `fused`, and otherwise with three linear layers."""
    children = "qkv proj" if fused else "q_proj k_proj v_proj proj"
    return shared.attention_step(
        "packed attention with RoPE", cls, _attention, children, "scaling", "attention_dropout"
    )


def miniature_tower(cls: Any, **options: Any) -> Miniature:
    """A tiny tower, and a function that runs it on fixed patches. `options` must give it patches of two frames."""
    sizes = {"hidden_size": 32, "intermediate_size": 16, "patch_size": 1}
    tower = cls(cls.config_class(**sizes, **options, attn_implementation="sdpa"))
    grids = torch.tensor(_MINIATURE_GRIDS)
    patches = torch.randn(int(grids.prod(-1).sum()), 6)

    def run() -> Tensor:
        return torch.cat([value.flatten() for value in tower(patches, grids).values() if isinstance(value, Tensor)])

    return tower, run


def _attention(
    layer: Any,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any = None,
    max_seqlen: int | None = None,
    **kwargs: Any,
) -> Tensor | Decline:
    if reason := shared.attention_obstacle(layer, layer.attention_dropout, False, kwargs, position_embeddings):
        return Decline(reason)

    # Before the projections, so that a GPU has those to do while the host prepares the next launches.
    longest = _longest_span(cu_seqlens, len(hidden_states)) if max_seqlen is None else int(max_seqlen)
    if hasattr(layer, "qkv"):
        q, k, v = in_heads(layer.qkv(hidden_states).chunk(3, -1), layer.head_dim)
    else:
        q, k, v = shared.project_heads(layer, hidden_states)
    q, k = shared.rotate_halves(q, k, position_embeddings)
    # With SDPA, transformers lets the grids, and so the boundaries, stay on the CPU.
    out = ops.varlen_attention(q, k, v, cu_seqlens.to(q.device), longest, scale=layer.scaling)
    return layer.proj(out.flatten(-2))


def _longest_span(cu_seqlens: Tensor, tokens: int) -> int:
    """transformers works this out only for flash attention. Its SDPA path reads the lengths in every layer too."""
    if tokens <= 2:
        return tokens
    longest = int(cu_seqlens.diff().max().clamp(2, tokens).item())
    if torch.compiler.is_compiling():
        # A graph holds the length as an unknown, so the op's and SDPA's comparisons with it are answered here.
        if torch.is_grad_enabled():
            tokens = operator.index(tokens)  # the op's backward compares with a plain int, never a symbol
        _torch.assume(longest >= 2)
        _torch.assume(longest <= tokens)
        _torch.assume(longest < 2**31)
    return longest
