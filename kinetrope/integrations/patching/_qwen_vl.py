"""The vision towers of Qwen2.5-VL and Qwen3-VL. Their patches come in cell order, so merging needs no shuffle."""

from functools import partial

from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen2_5
from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen3

from kinetrope.integrations.patching._layers import LAYER_NORM, rms_norm
from kinetrope.integrations.patching._packed import miniature_tower, packed_attention
from kinetrope.integrations.patching._step import Family

_miniature = partial(
    miniature_tower, out_hidden_size=8, depth=2, num_heads=2, temporal_patch_size=2, spatial_merge_size=2
)
_ATTENTION = packed_attention((qwen2_5.Qwen2_5_VLVisionAttention, qwen3.Qwen3VLVisionAttention), fused=True)

FAMILIES = {
    cls: Family((norm, _ATTENTION), partial(_miniature, cls, **options))
    for cls, norm, options in (
        (
            qwen2_5.Qwen2_5_VisionTransformerPretrainedModel,
            rms_norm(qwen2_5.Qwen2_5_VLRMSNorm),
            {"window_size": 4, "fullatt_block_indexes": [1]},
        ),
        (qwen3.Qwen3VLVisionModel, LAYER_NORM, {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}),
    )
}
