"""SmolVLM and Idefics3, one design under two names: a vision transformer, a pixel shuffle and a Llama."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin
from transformers.activations import GELUTanh

from kinetrope import ops
from kinetrope.integrations.patching._step import Decline, Miniature, Recipe, Step, library_of, patch_on
from kinetrope.integrations.patching.transformers_models import _shared as shared
from kinetrope.integrations.patching.transformers_models.llama import DECODE_CACHE


def _vision_attention(
    layer: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor | None] | Decline:
    mask = shared.masking(layer, attention_mask, len(hidden_states))
    if (reason := shared.attention_obstacle(layer, layer.dropout, False, kwargs)) or mask is None:
        return Decline(reason or "attention mask")
    q, k, v = shared.project_heads(layer, hidden_states)
    return layer.out_proj(ops.attention(q, k, v, scale=layer.scale, **mask).flatten(-2)), None


def _embeddings(embeddings: Any, pixel_values: Tensor, patch_attention_mask: Tensor) -> Tensor:
    # They come transposed, and every residual sum would keep that layout, for every norm to copy.
    return patch_on(embeddings).original(pixel_values, patch_attention_mask).contiguous()


def _gelu(module: Any, input: Tensor) -> Tensor:
    return ops.activation(input.reshape(-1, input.shape[-1]), "gelu_tanh").view(input.shape)


def _pixel_shuffle(connector: Any, x: Tensor, scale_factor: int = 2) -> Tensor:
    images, tokens, _ = x.shape
    side = int(math.sqrt(tokens))
    if side * side != tokens:
        raise ValueError(f"x must hold a square grid of patches for each image, got {tokens} patches")
    merged = ops.pixel_shuffle_downsample(x.flatten(0, 1), [(side, side)] * images, scale_factor, order="cell")
    return merged.unflatten(0, (images, tokens // scale_factor**2))


def _miniature(cls: Any) -> Miniature:
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
    tokens = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
    config = cls.config_class(
        vision_config={**sizes, "image_size": 8, "patch_size": 2},
        text_config={**sizes, **tokens, "model_type": "llama", "vocab_size": 16, "num_key_value_heads": 2},
        image_token_id=1,
        pad_token_id=0,
        scale_factor=2,
        attn_implementation="sdpa",
    )
    ids = torch.tensor([[2, 1, 1, 1, 1, 3]])
    return shared.miniature(cls(config), input_ids=ids, pixel_values=torch.randn(1, 1, 3, 8, 8))


def recipe(cls: type) -> Recipe:
    """The text model is a recipe of its own."""
    prefix = "SmolVLM" if cls.__name__.startswith("SmolVLM") else "Idefics3"
    attention, embeddings, connector = (
        getattr(library_of(cls), prefix + part) for part in ("VisionAttention", "VisionEmbeddings", "Connector")
    )
    projections = "q_proj k_proj v_proj out_proj"
    steps = (
        shared.LAYER_NORM,
        shared.attention_step("vision attention", attention, _vision_attention, projections, "scale", "dropout"),
        Step("dense embeddings", embeddings, _embeddings, always=True),
        Step("GELU", GELUTanh, _gelu, required=False),
        Step("pixel shuffle", connector, _pixel_shuffle, "pixel_shuffle"),
        *[DECODE_CACHE] * issubclass(cls, GenerationMixin),
    )
    return Recipe(steps, partial(_miniature, cls))
