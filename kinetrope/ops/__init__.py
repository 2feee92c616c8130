"""The ops. Each runs by one of its routes, a kernel or its plain PyTorch twin, as `kinetrope.backend` chooses."""

from kinetrope.ops._activation import activation as activation
from kinetrope.ops._adaln import adaln as adaln, gated_residual as gated_residual, residual_adaln as residual_adaln
from kinetrope.ops._attention import attention as attention, varlen_attention as varlen_attention
from kinetrope.ops._attention_merge import merge_attention as merge_attention
from kinetrope.ops._confidence import token_confidence as token_confidence
from kinetrope.ops._experts import (
    expert_mlp as expert_mlp,
    route_experts as route_experts,
    weighted_sum as weighted_sum,
)
from kinetrope.ops._grids import PackedGrids as PackedGrids
from kinetrope.ops._grouped import grouped_linear as grouped_linear
from kinetrope.ops._linear_gelu import linear_gelu as linear_gelu
from kinetrope.ops._modules import (
    AdaLN as AdaLN,
    PixelShuffleDownsample as PixelShuffleDownsample,
    RotaryEmbedding as RotaryEmbedding,
)
from kinetrope.ops._quantize import Quantized as Quantized, quantize as quantize
from kinetrope.ops._quantized_linear import quantized_linear as quantized_linear
from kinetrope.ops._ring import RingKV as RingKV
from kinetrope.ops._ring_attention import ring_attention as ring_attention
from kinetrope.ops._ring_step import ring_step as ring_step
from kinetrope.ops._rope import rope as rope, rope_with_value_residual as rope_with_value_residual
from kinetrope.ops._rope_tables import rope_table as rope_table, rope_table_2d as rope_table_2d
from kinetrope.ops._shuffle import (
    pixel_shuffle as pixel_shuffle,
    pixel_shuffle_downsample as pixel_shuffle_downsample,
    pixel_unshuffle as pixel_unshuffle,
)

__all__ = [name for name in dir() if not name.startswith("_")]
