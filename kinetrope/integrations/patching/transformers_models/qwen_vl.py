"""The vision towers of Qwen2-VL to Qwen3.5. Their patches come in cell order, so merging needs no shuffle."""

from functools import partial
from typing import Any

from kinetrope.integrations.patching._step import Recipe, library_of
from kinetrope.integrations.patching.transformers_models._packed import miniature_tower, packed_attention
from kinetrope.integrations.patching.transformers_models._shared import LAYER_NORM, rms_norm


def recipe(cls: type) -> Recipe:
    library, prefix, norm = library_of(cls), cls.__name__.partition("Vision")[0], LAYER_NORM
    options: dict[str, Any] = {"depth": 2, "num_heads": 2, "temporal_patch_size": 2, "spatial_merge_size": 2}
    if prefix in ("Qwen2", "Qwen2VL"):
        tower, attention = library.Qwen2VisionTransformerPretrainedModel, library.VisionAttention
        options |= {"embed_dim": 32}
    elif prefix.startswith("Qwen2_5"):
        tower, attention = library.Qwen2_5_VisionTransformerPretrainedModel, library.Qwen2_5_VLVisionAttention
        options |= {"out_hidden_size": 8, "window_size": 4, "fullatt_block_indexes": [1]}
        norm = rms_norm(library.Qwen2_5_VLRMSNorm)
    else:
        tower, attention = (getattr(library, f"{prefix}Vision{part}") for part in ("Model", "Attention"))
        options |= {"out_hidden_size": 8, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    return Recipe((norm, packed_attention(attention, fused=True)), partial(miniature_tower, tower, **options))
