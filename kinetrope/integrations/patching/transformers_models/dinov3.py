"""transformers' DINOv3: RoPE on the patches, but not on the class and register tokens before them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._layers import leave_unturned
from kinetrope.integrations.patching._step import Decline, Miniature, Recipe, library_of
from kinetrope.integrations.patching.transformers_models import _shared as shared


def _attention(
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_embeddings: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None] | Decline:
    tables, mask = position_embeddings, shared.masking(layer, attention_mask, len(hidden_states))
    if (reason := shared.attention_obstacle(layer, layer.dropout, False, kwargs, tables)) or mask is None:
        return Decline(reason or "attention mask")
    q, k, v = shared.project_heads(layer, hidden_states)
    q, k = shared.rotate_halves(q, k, leave_unturned(tables, before=q.shape[1] - tables[0].shape[-2]))
    return layer.o_proj(ops.attention(q, k, v, scale=layer.scaling, **mask).flatten(-2)), None


def _miniature(cls: Any) -> Miniature:
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = cls(cls.config_class(**sizes, patch_size=2, num_register_tokens=1, attn_implementation="sdpa"))
    return shared.miniature(model, pixel_values=torch.randn(1, 3, 4, 6))


def recipe(cls: type) -> Recipe:
    dinov3, children = library_of(cls), "q_proj k_proj v_proj o_proj"
    attention = shared.attention_step(
        "vision attention with RoPE", dinov3.DINOv3ViTAttention, _attention, children, "scaling", "dropout"
    )
    return Recipe((shared.LAYER_NORM, attention), partial(_miniature, dinov3.DINOv3ViTModel))
