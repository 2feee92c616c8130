"""What vision towers over packed images share: half-split RoPE, then attention within each image or window."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching._coverage import attention_obstacle
from kinetrope.integrations.patching._replacement import Replacement
from kinetrope.integrations.patching._step import Step

# A clip and an image, neither square, with windows that the edges cut short.
_MINIATURE_GRIDS = ((2, 2, 6), (1, 6, 4))


def packed_attention(classes: tuple[type[nn.Module], ...], *, fused: bool) -> Step:
    """The step for layers that project with one `qkv` if `fused`, and otherwise with three linear layers."""
    return Step(
        "packed attention with RoPE",
        classes,
        _attention,
        reads=("config", "head_dim", "scaling", "attention_dropout", "is_causal"),
        children=("qkv", "proj") if fused else ("q_proj", "k_proj", "v_proj", "proj"),
    )


def runner(tower: nn.Module, patch_width: int) -> Callable[[], Tensor]:
    """A function that runs a miniature tower on fixed patches, and joins its outputs."""
    grids = torch.tensor(_MINIATURE_GRIDS)
    patches = torch.randn(int(grids.prod(-1).sum()), patch_width)
    return lambda: torch.cat([value.flatten() for value in tower(patches, grids).values() if isinstance(value, Tensor)])


def _attention(
    call: Replacement,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: Any = None,
    max_seqlen: int | None = None,
    **kwargs: Any,
) -> Tensor:
    layer = call.module
    reason = attention_obstacle(layer, None, layer.attention_dropout, False, kwargs)
    if reason is None and any(table.requires_grad for table in position_embeddings):
        reason = "learned RoPE tables"
    if reason:
        call.count(reason)
        return call.original(hidden_states, cu_seqlens, position_embeddings, max_seqlen, **kwargs)

    # Before the projections, so that a GPU has those to do while the host prepares the next launches.
    longest = _longest_span(cu_seqlens, len(hidden_states)) if max_seqlen is None else int(max_seqlen)
    if hasattr(layer, "qkv"):
        projected = layer.qkv(hidden_states).chunk(3, -1)
    else:
        projected = [project(hidden_states) for project in (layer.q_proj, layer.k_proj, layer.v_proj)]
    q, k, v = (x.unflatten(-1, (-1, layer.head_dim)) for x in projected)
    # The tables hold each angle twice, once for each channel of a pair.
    cos, sin = (table[..., : layer.head_dim // 2] for table in position_embeddings)
    q, k = ops.rope(q, k, cos, sin)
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
        torch._check(longest >= 2)
        torch._check(longest <= tokens)
        torch._check(longest < 2**31)
    return longest
