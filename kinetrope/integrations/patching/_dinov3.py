"""transformers' DINOv3: RoPE on the patches, but not on the class and register tokens before them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kinetrope import ops
from kinetrope.integrations.patching import _layers as shared
from kinetrope.integrations.patching._step import Call, Decline, Family, Step, library_of


def _attention(
    call: Call,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Decline:
    layer, tables = call.module, position_embeddings
    mask = shared.masking(layer, attention_mask, len(hidden_states))
    reason = shared.attention_obstacle(layer, layer.dropout, False, kwargs)
    if reason or mask is None or any(table.requires_grad for table in tables):
        return Decline(reason or ("attention mask" if mask is None else "learned RoPE tables"))
    q, k, v = shared.project_heads(layer, hidden_states)
    q, k = shared.rotate_halves(q, k, shared.leave_unturned(tables, before=q.shape[1] - tables[0].shape[-2]))
    return layer.o_proj(ops.attention(q, k, v, scale=layer.scaling, **mask).flatten(-2)), None


def _miniature(cls: Any) -> tuple[nn.Module, Callable[[], Tensor]]:
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = cls(cls.config_class(**sizes, patch_size=2, num_register_tokens=1, attn_implementation="sdpa"))
    pixels = torch.randn(1, 3, 4, 6)
    return model, lambda: model(pixels).last_hidden_state


def family(cls: type) -> Family:
    dinov3 = library_of(cls)
    attention = Step(
        "vision attention with RoPE",
        dinov3.DINOv3ViTAttention,
        _attention,
        reads=("config", "head_dim", "scaling", "dropout", "is_causal"),
        children=("q_proj", "k_proj", "v_proj", "o_proj"),
    )
    return Family((shared.LAYER_NORM, attention), partial(_miniature, dinov3.DINOv3ViTModel))
