"""The ops. Each runs by one of its routes, a kernel or its plain PyTorch twin, as `kinetrope.backend` chooses."""

from kinetrope.ops._activation import activation
from kinetrope.ops._adaln import adaln, gated_residual, residual_adaln
from kinetrope.ops._attention import attention, varlen_attention
from kinetrope.ops._attention_merge import merge_attention
from kinetrope.ops._confidence import token_confidence
from kinetrope.ops._experts import expert_mlp, route_experts, weighted_sum
from kinetrope.ops._grids import PackedGrids
from kinetrope.ops._grouped import grouped_linear
from kinetrope.ops._linear_gelu import linear_gelu
from kinetrope.ops._modules import AdaLN, PixelShuffleDownsample, RotaryEmbedding
from kinetrope.ops._quantize import Quantized, quantize
from kinetrope.ops._quantized_linear import quantized_linear
from kinetrope.ops._ring import RingKV
from kinetrope.ops._ring_attention import ring_attention
from kinetrope.ops._ring_step import ring_step
from kinetrope.ops._rope import rope, rope_with_value_residual
from kinetrope.ops._rope_tables import rope_table, rope_table_2d
from kinetrope.ops._shuffle import pixel_shuffle, pixel_shuffle_downsample, pixel_unshuffle

__all__ = [
    "AdaLN",
    "PackedGrids",
    "PixelShuffleDownsample",
    "Quantized",
    "RingKV",
    "RotaryEmbedding",
    "activation",
    "adaln",
    "attention",
    "expert_mlp",
    "gated_residual",
    "grouped_linear",
    "linear_gelu",
    "merge_attention",
    "pixel_shuffle",
    "pixel_shuffle_downsample",
    "pixel_unshuffle",
    "quantize",
    "quantized_linear",
    "residual_adaln",
    "ring_attention",
    "ring_step",
    "rope",
    "rope_table",
    "rope_table_2d",
    "rope_with_value_residual",
    "route_experts",
    "token_confidence",
    "varlen_attention",
    "weighted_sum",
]
