"""The vision tower of Muse Spark and Muse Glimmer: windowed and full layers, then a pixel shuffle."""

from functools import partial
from typing import Any

from torch import Tensor

from kinetrope import ops
from kinetrope.integrations.patching._step import Decline, Recipe, Step, library_of
from kinetrope.integrations.patching.transformers_models._packed import miniature_tower, packed_attention
from kinetrope.integrations.patching.transformers_models._shared import LAYER_NORM


def _pixel_shuffle(tower: Any, hidden_states: Tensor, grid_thw: Tensor, **kwargs: Any) -> Tensor | Decline:
    # The caller's own index overrides the grids, and need not be a permutation.
    if kwargs.get("pixel_shuffle_index") is not None:
        return Decline("argument pixel_shuffle_index")
    grids = [(height, width) for frames, height, width in grid_thw.tolist() for _ in range(frames)]
    return ops.pixel_shuffle_downsample(hidden_states, grids, tower.merge_size, order="channel")


_SIZES = {"num_hidden_layers": 2, "num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4}
_MERGING = {"patch_temporal": 2, "merge_size": 2}
_miniature = partial(miniature_tower, **_SIZES, layer_types=["window_attention", "full_attention"], **_MERGING)


def recipe(cls: type) -> Recipe:
    attention = packed_attention(getattr(library_of(cls), cls.__name__.replace("Model", "Attention")), fused=False)
    shuffle = Step("pixel shuffle", cls, _pixel_shuffle, "pixel_shuffle", reads=("merge_size",))
    return Recipe((LAYER_NORM, attention, shuffle), partial(_miniature, cls))
